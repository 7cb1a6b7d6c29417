//! The `oidc` auth-provider, which is the only one that kubectl still has.
//!
//! Its tokens live in the kubeconfig. A refresh token may be good only once, so new tokens are
//! written back, as kubectl writes them.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use http::{Request, header};
use http_body_util::{BodyExt, Limited};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use tokio::runtime::Handle;
use tower::BoxError;
use tracing::warn;
use url::{Position, Url};

use super::fields::pem;
use super::{Context, Files, USERS};
use crate::k8s::documents::InputError;
use crate::k8s::pointer::text;
use crate::net::connector::basic_authorization;
use crate::net::pool::Pool;
use crate::net::server::full;
use crate::net::tls::outbound::Trust;

const CONFIG: &str = "/auth-provider/config";
/// A token that has less left counts as expired.
const MARGIN: SignedDuration = SignedDuration::from_secs(10);
const DEADLINE: Duration = Duration::from_secs(30);
const MAX_REPLY: usize = 1 << 20;

impl Context {
    /// The auth-provider's token, and its expiry. It blocks while the token is refreshed.
    pub(super) fn provider_token(&mut self) -> Result<(String, Timestamp), String> {
        let name = text(&self.user, "/auth-provider/name");
        if name != "oidc" {
            return Err(format!(
                "the auth-provider {name:?} is not in kubectl any more; use a credential plugin"
            ));
        }
        let is_usable =
            |user: &Value| id_token(user).filter(|(_, end)| Timestamp::now() + MARGIN < *end);
        if is_usable(&self.user).is_none() {
            // kubectl may have spent our refresh token since we read it.
            let stored = self.stored_user().filter(|stored| {
                id_token(stored).map(|(_, end)| end) > id_token(&self.user).map(|(_, end)| end)
            });
            let config = stored.as_ref().and_then(|stored| stored.pointer(CONFIG));
            self.set_config(config.unwrap_or(&json!({})));
        }
        if let Some(token) = is_usable(&self.user) {
            return Ok(token);
        }
        let config = self.user.pointer(CONFIG).unwrap_or(&Value::Null);
        let tokens = refresh(config).map_err(|e| format!("cannot refresh the oidc token: {e}"))?;
        self.set_config(&tokens);
        if let Some((file, name)) = &self.user_entry
            && let Err(error) = store(file, name, &tokens)
        {
            warn!("cannot keep the new oidc tokens: {error}");
        }
        id_token(&self.user).ok_or_else(|| "the oidc issuer's id_token has no expiry".to_owned())
    }

    fn set_config(&mut self, fields: &Value) {
        json_patch::merge(&mut self.user, &as_patch(fields));
    }

    fn stored_user(&self) -> Option<Value> {
        let (file, name) = self.user_entry.as_ref()?;
        let files = Files::read(Some(file)).ok()?;
        files.find(USERS, name).map(|(_, user)| user.clone())
    }
}

fn as_patch(config: &Value) -> Value {
    json!({"auth-provider": {"config": config}})
}

/// The ID token and its expiry. Only the API server verifies it.
fn id_token(user: &Value) -> Option<(String, Timestamp)> {
    let token = text(user.pointer(CONFIG)?, "/id-token");
    let claims = BASE64_URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?);
    let claims: Value = serde_json::from_slice(&claims.ok()?).ok()?;
    let end = Timestamp::from_second(claims.get("exp")?.as_f64()? as i64);
    Some((token.to_owned(), end.ok()?))
}

fn store(file: &Path, name: &str, tokens: &Value) -> Result<(), InputError> {
    let mut files = Files::read(Some(file))?;
    let mut user = files.require(USERS, name)?.1.clone();
    json_patch::merge(&mut user, &as_patch(tokens));
    for file in &mut files.0 {
        file.put(USERS, name, user.clone());
        file.stage()?.map(|staged| staged.commit()).transpose()?;
    }
    Ok(())
}

/// Redeems the refresh token, and returns the fields of `config` to update.
fn refresh(config: &Value) -> Result<Value, BoxError> {
    let required = |name: &str| match text(config, &format!("/{name}")) {
        "" => Err(format!("its config has no {name}")),
        value => Ok(value),
    };
    let (refresh_token, client) = (required("refresh-token")?, required("client-id")?);
    let (issuer, secret) = (required("idp-issuer-url")?, text(config, "/client-secret"));
    let authority = pem(config, "idp-certificate-authority")?;
    let trust = authority.map_or_else(|| Ok(Trust::system()), |pem| Trust::bundle(&pem))?;
    let call = |url: &str, request: http::request::Builder, body: String| {
        let exchange =
            async { tokio::time::timeout(DEADLINE, call(&trust, url, request, body)).await? };
        Handle::current().block_on(exchange)
    };

    let issuer = issuer.trim_end_matches('/');
    let discovery = format!("{issuer}/.well-known/openid-configuration");
    let metadata = call(&discovery, Request::builder(), String::new())?;
    let endpoint = text(&metadata, "/token_endpoint");
    let post =
        || Request::post("/").header(header::CONTENT_TYPE, "application/x-www-form-urlencoded");
    let form = |more: &[(&str, &str)]| {
        form_urlencoded::Serializer::new(String::new())
            .append_pair("grant_type", "refresh_token")
            .append_pair("refresh_token", refresh_token)
            .extend_pairs(more.iter().filter(|(_, value)| !value.is_empty()))
            .finish()
    };
    let escaped = |part: &str| String::from_iter(form_urlencoded::byte_serialize(part.as_bytes()));
    let login =
        basic_authorization(&escaped(client), &escaped(secret)).ok_or("client-id is invalid")?;
    // Some issuers want the client's name in a header, and some in the form.
    let in_header = post().header(header::AUTHORIZATION, login);
    let in_form = form(&[("client_id", client), ("client_secret", secret)]);
    let reply =
        call(endpoint, in_header, form(&[])).or_else(|_| call(endpoint, post(), in_form))?;
    match (text(&reply, "/id_token"), text(&reply, "/refresh_token")) {
        ("", _) => Err("the issuer gave no id_token".into()),
        (id, "") => Ok(json!({"id-token": id})),
        (id, next) => Ok(json!({"id-token": id, "refresh-token": next})),
    }
}

async fn call(
    trust: &Arc<Trust>,
    url: &str,
    request: http::request::Builder,
    body: String,
) -> Result<Value, BoxError> {
    let url = Url::parse(url).map_err(|error| format!("{url:?}: {error}"))?;
    let request = request.uri(&url[Position::BeforePath..Position::AfterQuery]);
    let response = Pool::to(&url, trust)?.send(request.body(full(body))?).await;
    let (head, body) = response.map_err(|e| format!("{url}: {e}"))?.into_parts();
    if !head.status.is_success() {
        return Err(format!("{url} answered {}", head.status).into());
    }
    let bytes = Limited::new(body, MAX_REPLY).collect().await?.to_bytes();
    Ok(serde_json::from_slice(&bytes).map_err(|_| format!("{url} did not answer in JSON"))?)
}
