//! Adds to a denial what only the proxy knows of its request.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use http::header::USER_AGENT;

use super::sender::Sender;
use crate::admission::report::DeniedRequest;
use crate::k8s::attributes::UserInfo;
use crate::proxy::authenticate::{Caller, CertificateHolder};
use crate::proxy::headers::{FORWARDED_FOR, entries};
use crate::proxy::identity::{impersonation, whoami};

const MAX_ADDRESSES: usize = 16;
const REVIEW_WITHIN: Duration = Duration::from_secs(5);

impl Sender<'_> {
    pub(super) fn audit(&self, mut denied: DeniedRequest) {
        let (head, recorder) = (&self.head, Arc::clone(&self.shared.parts.recorder));
        let address = |entry: &[u8]| str::from_utf8(entry).ok()?.parse::<IpAddr>().ok();
        let addresses = entries(&head.headers, &FORWARDED_FOR).filter_map(address);
        let mut addresses = Vec::from_iter(addresses.map(|it| it.to_string()));
        // Only the last is the connection's own. The caller chose the others.
        denied.source_ips = addresses.split_off(addresses.len().saturating_sub(MAX_ADDRESSES));
        denied.verb = self.verb();
        denied.uri = match head.uri.path_and_query() {
            // The query of an exec holds its command, and so may hold a password.
            Some(uri) if !uri.path().ends_with("/exec") => uri.to_string(),
            _ => head.uri.path().to_owned(),
        };
        if let Some(agent) = head.headers.get(USER_AGENT) {
            denied.user_agent = String::from_utf8_lossy(agent.as_bytes()).into_owned();
        }
        if let Some(CertificateHolder(holder)) = head.extensions.get() {
            denied.impersonator = Some(UserInfo::clone(holder));
        }
        if !matches!(self.caller, Caller::Forwarded) || !impersonation::is_asked(&head.headers) {
            return recorder.audit(&denied);
        }
        // Asked only now, so that a write that passes does not pay for it.
        let (upstream, headers) = (self.shared.upstream.clone(), head.headers.clone());
        tokio::spawn(async move {
            let holder = whoami::token_holder(&upstream, headers);
            let holder = tokio::time::timeout(REVIEW_WITHIN, holder).await;
            denied.impersonator = Some(holder.ok().and_then(Result::ok).unwrap_or(UserInfo {
                username: "(unknown)".to_owned(),
                ..UserInfo::default()
            }));
            recorder.audit(&denied);
        });
    }
}
