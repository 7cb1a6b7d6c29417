//! Makes a session of a context, with the credentials that kubectl would send.

use std::path::Path;

use http::{HeaderMap, HeaderValue};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::fields::{field, pem};
use super::{Context, FILE_FIELDS, plugin};
use crate::cluster::connection::{self, ConfigSource};
use crate::cluster::impersonation;
use crate::cluster::session::{Session, Sessions};
use crate::k8s::attributes::UserInfo;
use crate::k8s::documents::InputError;
use crate::k8s::pointer::text;
use crate::net::connector::basic_authorization;
use crate::net::is_loopback;
use crate::net::pool::Pool;
use crate::net::tls::outbound::ClientIdentity;

/// If the user has any of these, kubectl does not run its credential plugin.
const FIXED_CREDENTIALS: [&str; 5] = [
    "token",
    "tokenFile",
    "username",
    "client-certificate",
    "client-certificate-data",
];

impl Context {
    pub(crate) async fn connect(&self) -> Result<Sessions, InputError> {
        connection::connect(ConfigSource::Context(self.clone())).await
    }

    /// The files that a session is made from.
    pub(crate) fn files(&self) -> impl Iterator<Item = &Path> {
        let named = [&self.cluster, &self.user]
            .into_iter()
            .flat_map(|entry| FILE_FIELDS.map(|pointer| text(entry, pointer)));
        named.filter(|path| !path.is_empty()).map(Path::new)
    }

    /// Also returns when the credential expires. It blocks while a plugin runs.
    pub(crate) fn session(&mut self) -> Result<(Session, Option<Timestamp>), String> {
        let server = self.server()?;
        let acts_as = acts_as(&self.user)?;
        self.read_token_file()?;
        let has = |name: &&str| self.user.get(name).is_some();
        let uses_provider = has(&"auth-provider") && !has(&"token");
        let exec = (self.user.get("exec").cloned()).filter(|_| !FIXED_CREDENTIALS.iter().any(has));
        // kubectl sends no credential in the clear. Over loopback, nobody else can read it.
        let is_private = server.url.scheme() == "https" || is_loopback(&server.url);
        let (user, expiry) = match &exec {
            _ if !is_private => (json!({}), None),
            Some(exec) => plugin::run(exec, &self.cluster)?,
            None if uses_provider => {
                let (token, expiry) = self.provider_token()?;
                let mut user = self.user.clone();
                json_patch::merge(&mut user, &json!({"token": token}));
                (user, Some(expiry))
            }
            None => (self.user.clone(), None),
        };
        let prefix = server.url.path().trim_end_matches('/').to_owned();
        let [authenticated, anonymous] = server.connectors(identity(&user)?)?;
        let session = Session {
            prefix,
            anonymous: Pool::new(anonymous),
            authenticated: Pool::new(authenticated),
            authorization: authorization(&user)?,
            acts_as,
            is_renewable: is_private && exec.is_some(),
        };
        Ok((session, expiry))
    }

    /// The file's token takes the place of `token`. So, as in kubectl, a file that is missing or
    /// empty leaves the last token in use.
    fn read_token_file(&mut self) -> Result<(), String> {
        let Some(file) = field::<String>(&self.user, "tokenFile")? else {
            return Ok(());
        };
        let cause = match std::fs::read_to_string(&file) {
            Ok(token) if token.trim().is_empty() => "it is empty".to_owned(),
            Ok(token) => {
                json_patch::merge(&mut self.user, &json!({"token": token}));
                return Ok(());
            }
            Err(error) => error.to_string(),
        };
        match self.user.get("token") {
            Some(_) => Ok(()),
            None => Err(format!("tokenFile {file}: {cause}")),
        }
    }
}

fn identity(user: &Value) -> Result<Option<ClientIdentity>, String> {
    let Some(certificate) = pem(user, "client-certificate")? else {
        return Ok(None);
    };
    let key = pem(user, "client-key")?.ok_or("the client certificate has no client-key")?;
    ClientIdentity::read(&certificate, &key).map(Some)
}

fn authorization(user: &Value) -> Result<Option<HeaderValue>, String> {
    let token = field::<String>(user, "token")?;
    match (token, field::<String>(user, "username")?) {
        (None, None) => Ok(None),
        (Some(_), Some(_)) => Err("a token cannot go with a username".to_owned()),
        (None, Some(name)) => {
            let password: String = field(user, "password")?.unwrap_or_default();
            Ok(basic_authorization(&name, &password))
        }
        (Some(token), None) => {
            let mut value = HeaderValue::try_from(format!("Bearer {}", token.trim()))
                .map_err(|_| "the token has a character that no header can hold")?;
            value.set_sensitive(true);
            Ok(Some(value))
        }
    }
}

fn acts_as(user: &Value) -> Result<Option<(UserInfo, HeaderMap)>, String> {
    let wanted = UserInfo {
        username: field(user, "as")?.unwrap_or_default(),
        uid: field(user, "as-uid")?.unwrap_or_default(),
        groups: field(user, "as-groups")?.unwrap_or_default(),
        extra: field(user, "as-user-extra")?.unwrap_or_default(),
    };
    if wanted.username.is_empty() {
        return match wanted.uid.is_empty() && wanted.groups.is_empty() && wanted.extra.is_empty() {
            true => Ok(None),
            false => Err("as-uid, as-groups and as-user-extra need `as`".to_owned()),
        };
    }
    let mut headers = HeaderMap::new();
    impersonation::append_user(&mut headers, &wanted).map_err(|error| format!("as: {error}"))?;
    Ok(Some((wanted, headers)))
}
