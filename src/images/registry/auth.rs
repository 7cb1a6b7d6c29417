//! Logging in: Basic, and Bearer tokens from the realm that a registry names.

use std::sync::Arc;
use std::time::{Duration, Instant};

use http::header::WWW_AUTHENTICATE;
use http::{HeaderValue, StatusCode};
use serde_json::Value;
use url::Url;

use super::addresses::Scope;
use super::logins::Login;
use super::transport::{Call, Reply, shown};
use super::{Repository, TIMEOUT, within};
use crate::images::cache::{Fetched, Key};
use crate::k8s::image::registries::RegistryError::{self, Failed, Unauthorized, Unavailable};

const MAX_TOKEN_REPLY: usize = 128 << 10;
const MAX_CHALLENGE: usize = 4096;
/// In seconds. The first is the specification's.
const DEFAULT_TOKEN_LIFETIME: u64 = 60;
const MAX_TOKEN_LIFETIME: u64 = 3600;

#[derive(Clone, PartialEq, Hash)]
pub(super) enum Challenge {
    /// The registry has been asked, and wants no login.
    Open,
    Basic,
    Bearer(Arc<Realm>),
}

#[derive(PartialEq, Hash)]
pub(super) struct Realm {
    url: Url,
    service: Option<String>,
}

impl Challenge {
    fn of(reply: &Reply) -> Option<Self> {
        let headers = reply.headers.get_all(WWW_AUTHENTICATE).iter();
        let texts = headers.filter_map(|it| it.to_str().ok().filter(|it| it.len() < MAX_CHALLENGE));
        let mut basic = None;
        for offer in texts.flat_map(|it| http_auth::ChallengeParser::new(it).map_while(Result::ok))
        {
            let parameter = |wanted: &str| {
                let mut all = offer.params.iter();
                let (_, value) = all.find(|(name, _)| name.eq_ignore_ascii_case(wanted))?;
                Some(value.to_unescaped())
            };
            if offer.scheme.eq_ignore_ascii_case("basic") {
                basic = Some(Self::Basic);
            } else if offer.scheme.eq_ignore_ascii_case("bearer")
                && let Some(url) = parameter("realm").and_then(|it| reply.url.join(&it).ok())
            {
                let service = parameter("service");
                return Some(Self::Bearer(Arc::new(Realm { url, service })));
            }
        }
        basic
    }
}

fn is_refusal(status: StatusCode) -> bool {
    matches!(status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN)
}

impl Repository {
    /// Tries each login, then none. It starts from what worked last, so it is mostly one request.
    pub(super) async fn get(&self, call: Call) -> Result<Reply, RegistryError> {
        let (client, origin, started) = (&self.client, self.base.origin(), Instant::now());
        let mut challenge = client.challenges.get(&origin);
        // Once set, the challenge is the current one, and older tokens are not to be trusted.
        let mut since = None;
        let anonymous = Login::default();
        let mut logins = Vec::from_iter(self.keyring.logins.iter().chain([&anonymous]).enumerate());
        let accepted = client.accepted.get(&self.key).unwrap_or_default();
        logins.sort_by_key(|(index, _)| *index != accepted);
        let mut asked_bare = false;
        'challenged: loop {
            for &(index, login) in &logins {
                let mut is_realm_stale = false;
                let authorization = match self.authorization(&challenge, login, since).await {
                    Ok(authorization) => authorization,
                    Err(Unauthorized(_)) if *login != anonymous => continue,
                    // A bare request shows whether the registry still names that realm.
                    Err(_) if since.is_none() => {
                        is_realm_stale = true;
                        None
                    }
                    Err(Unauthorized(_)) => continue,
                    Err(error) => return Err(error),
                };
                let is_bare = authorization.is_none();
                if is_bare && asked_bare {
                    continue;
                }
                asked_bare |= is_bare;
                let call = Call {
                    authorization,
                    ..call.clone()
                };
                let reply = client.transport.send(call, &self.budget).await?;
                // Another host's challenge would lead the login to a realm of that host's choice.
                if reply.url.origin() != origin {
                    return Ok(reply);
                }
                let current = match reply.status.as_u16() {
                    _ if since.is_some() => None,
                    401 => Challenge::of(&reply),
                    403 | 404 if challenge.is_none() && logins.len() > 1 => self.ping().await?,
                    _ => None,
                };
                if let Some(current) = current {
                    client.challenges.insert(origin.clone(), current.clone());
                    if current != Challenge::Open {
                        since = Some(started);
                        challenge = Some(current);
                        continue 'challenged;
                    }
                }
                if !is_refusal(reply.status) {
                    if is_realm_stale {
                        client.challenges.remove(&origin);
                    } else if index != accepted && reply.status.is_success() {
                        client.accepted.insert(self.key, index);
                    }
                    return Ok(reply);
                }
            }
            return Err(self.unauthorized());
        }
    }

    /// Some registries hide a repository from strangers, and ask for a login only at their root.
    async fn ping(&self) -> Result<Option<Challenge>, RegistryError> {
        let mut url = self.base.clone();
        url.set_path("/v2/");
        let call = Call::new(url, "*/*", MAX_TOKEN_REPLY);
        let reply = self.client.transport.send(call, &self.budget).await?;
        if let error @ Unavailable(_) = reply.unexpected() {
            return Err(error);
        }
        let is_own = reply.url.origin() == self.base.origin();
        let challenge = Challenge::of(&reply).filter(|_| is_own);
        Ok(challenge.or(Some(Challenge::Open)))
    }

    fn unauthorized(&self) -> RegistryError {
        let (host, path) = (shown(&self.base), &self.path);
        let mut text = match self.keyring.logins.len() {
            0 => format!(
                "{host} wants a login for {path}, or has no such repository, and no pull secret names that host"
            ),
            1 => format!("{host} refused the login for {path}"),
            count => format!("{host} refused all {count} logins for {path}"),
        };
        text.extend(self.keyring.unused.iter().map(|why| format!(" ({why})")));
        Unauthorized(text)
    }

    async fn authorization(
        &self,
        challenge: &Option<Challenge>,
        login: &Login,
        since: Option<Instant>,
    ) -> Result<Option<HeaderValue>, RegistryError> {
        let realm = match (challenge, &login.registry_token) {
            (None | Some(Challenge::Open), _) => return Ok(None),
            (Some(Challenge::Basic), _) if login.basic.is_some() => return Ok(login.basic.clone()),
            (_, Some(token)) => return Ok(bearer(token)),
            (Some(Challenge::Basic), _) => return Ok(None),
            (Some(Challenge::Bearer(realm)), _) => realm,
        };
        let key = Key::of((&self.base, realm, login));
        if let Some(token) = self.client.tokens.kept(key, since) {
            return Ok(Some(token));
        }
        let (call, client) = (self.token_call(realm, login), Arc::clone(&self.client));
        let (registry, origin) = (shown(&self.base), self.base.origin());
        // Other operations share this fetch, so it has a budget and a deadline of its own.
        let fetch = move |read_at| async move {
            let (host, budget) = (shown(&call.url), client.transport.budget());
            let reply = within(
                read_at + TIMEOUT,
                &host,
                client.transport.send(call, &budget),
            );
            let of_realm = |cause| format!("the token realm of {registry}: {cause}");
            (reply.await.and_then(|reply| token(&reply, read_at))).map_err(|error| match error {
                Failed(cause) => Failed(of_realm(cause)),
                Unavailable(cause) => {
                    // A realm that never answers leaves no time to learn that it has moved.
                    client.challenges.remove(&origin);
                    Unavailable(of_realm(cause))
                }
                refusal => refusal,
            })
        };
        let fetched = self.client.tokens.get(key, since, None, fetch).await?;
        Ok(Some(fetched.value))
    }

    /// The scope is ours to choose: a challenge might ask for more than pulling this repository.
    fn token_call(&self, realm: &Realm, login: &Login) -> Call {
        let scope = format!("repository:{}:pull", self.path);
        let mut fields = vec![("scope", scope.as_str())];
        fields.extend(realm.service.as_deref().map(|service| ("service", service)));
        let mut call = Call::new(realm.url.clone(), "application/json", MAX_TOKEN_REPLY);
        let registry = self.client.transport.scope_of(&self.base);
        call.scope = realm_scope(&self.base, registry, &realm.url);
        call.redirect_scope = Some(Scope::Public);
        if let Some(token) = &login.identity_token {
            fields.extend([("grant_type", "refresh_token"), ("client_id", "kubegate")]);
            fields.push(("refresh_token", token));
            let mut form = form_urlencoded::Serializer::new(String::new());
            call.form = Some(form.extend_pairs(fields).finish());
        } else {
            call.url.query_pairs_mut().extend_pairs(fields);
            call.authorization.clone_from(&login.basic);
        }
        call
    }
}

/// GitLab's realm is on another port of the registry's host. On loopback that is another service.
fn realm_scope(registry: &Url, scope: Scope, realm: &Url) -> Scope {
    if realm.origin() == registry.origin() {
        Scope::Loopback
    } else if realm.host() == registry.host() {
        scope.min(Scope::Private)
    } else {
        Scope::Public
    }
}

fn token(reply: &Reply, read_at: Instant) -> Result<Fetched<HeaderValue>, RegistryError> {
    match reply.status.as_u16() {
        200 => {}
        // OAuth refuses a grant with 400, and some realms hide a repository with 404.
        400 | 401 | 403 | 404 => return Err(Unauthorized(String::new())),
        _ => return Err(reply.unexpected()),
    }
    let body: Value = serde_json::from_slice(&reply.body).unwrap_or_default();
    let field = |name| body.get(name)?.as_str().filter(|text| !text.is_empty());
    let value = field("token").or(field("access_token")).and_then(bearer);
    let value = value.ok_or_else(|| Failed(format!("{} sent no token", shown(&reply.url))))?;
    let seconds = body.get("expires_in").and_then(Value::as_u64);
    let seconds = seconds.unwrap_or(DEFAULT_TOKEN_LIFETIME);
    Ok(Fetched {
        weight: value.len(),
        value,
        read_at,
        lifetime: Duration::from_secs(seconds.min(MAX_TOKEN_LIFETIME)) * 9 / 10,
    })
}

fn bearer(token: &str) -> Option<HeaderValue> {
    let mut value = HeaderValue::try_from(format!("Bearer {token}")).ok()?;
    value.set_sensitive(true);
    Some(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_registrys_own_host_may_be_a_private_realm() {
        let registry = Url::parse("https://r.example:5050/v2/").unwrap();
        for (realm, scope, expected) in [
            ("r.example:5050", Scope::Public, Scope::Loopback),
            ("r.example", Scope::Private, Scope::Private),
            ("r.example", Scope::Loopback, Scope::Private),
            ("r.example", Scope::Public, Scope::Public),
            ("auth.r.example", Scope::Private, Scope::Public),
        ] {
            let realm = Url::parse(&format!("https://{realm}/token")).unwrap();
            assert_eq!(realm_scope(&registry, scope, &realm), expected, "{realm}");
        }
    }
}
