//! Docker configurations, matched to a repository as the kubelet matches them.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use http::HeaderValue;
use serde::Deserialize;
use serde_json::Value;

use crate::k8s::image::registries::Logins;
use crate::k8s::image::{DEFAULT_REGISTRY, DOCKER_HUB, Image};
use crate::k8s::support::one_line;
use crate::net::connector::basic_authorization;

const MAX_LOGINS: usize = 16;

/// The default is anonymous.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Login {
    pub(super) basic: Option<HeaderValue>,
    /// Is traded for a token at the realm.
    pub(super) identity_token: Option<String>,
    /// Goes to the registry as it is.
    pub(super) registry_token: Option<String>,
}

/// What some configurations hold for one repository.
#[derive(Clone, Default, Hash)]
pub(super) struct Keyring {
    pub(super) logins: Vec<Login>,
    /// Why a login that the user may count on is missing.
    pub(super) unused: Option<String>,
}

#[derive(Deserialize)]
struct Entry {
    auth: Option<String>,
    username: Option<String>,
    password: Option<String>,
    identitytoken: Option<String>,
    registrytoken: Option<String>,
}

impl Entry {
    fn login(self) -> Option<Login> {
        let given = |text: Option<String>| text.filter(|text| !text.is_empty());
        let pair = match given(self.auth) {
            Some(auth) => {
                let decoded = BASE64_STANDARD_NO_PAD.decode(auth.replace(['=', '\r', '\n'], ""));
                let decoded = String::from_utf8(decoded.ok()?).ok()?;
                let (user, password) = decoded.split_once(':')?;
                Some((user.to_owned(), password.to_owned()))
            }
            None => given(self.password).map(|it| (self.username.unwrap_or_default(), it)),
        };
        Some(Login {
            basic: pair.and_then(|(user, password)| basic_authorization(&user, &password)),
            identity_token: given(self.identitytoken),
            registry_token: given(self.registrytoken),
        })
    }
}

impl Keyring {
    pub(super) fn new(logins: &Logins, image: &Image) -> Self {
        let mut keyring = Self::default();
        for config in &logins.0 {
            match serde_json::from_slice(config) {
                Ok(config) => keyring.add(&config, image),
                Err(_) => keyring.unused = Some("a Docker configuration is not JSON".to_owned()),
            }
        }
        keyring.logins.truncate(MAX_LOGINS);
        keyring
    }

    fn add(&mut self, config: &Value, image: &Image) {
        // A `.dockercfg` is what `auths` holds.
        for entry in matching(config.get("auths").or(Some(config)), image) {
            match Entry::deserialize(entry).ok().and_then(Entry::login) {
                Some(login) if login == Login::default() || self.logins.contains(&login) => {}
                Some(login) => self.logins.push(login),
                None => self.unused = Some("a login for it is malformed".to_owned()),
            }
        }
        let helper = matching(config.get("credHelpers"), image).next();
        if let Some(name) = helper.or(config.get("credsStore")).and_then(Value::as_str)
            && !name.is_empty()
        {
            self.unused = Some(format!(
                "kubegate does not run the credential helper docker-credential-{}: put the login in `auths`",
                one_line(name, 40)
            ));
        }
    }
}

/// The values whose keys cover `image`, the most specific first.
fn matching<'a>(map: Option<&'a Value>, image: &Image) -> impl Iterator<Item = &'a Value> {
    let entries = map.and_then(Value::as_object).into_iter().flatten();
    let covering = entries.filter_map(|(key, value)| {
        let (host, path) = parse_key(key);
        let covers = covers_host(&host, &spelled(&image.registry)) && image.path.starts_with(path);
        covers.then_some(((path.len(), host, key), value))
    });
    BTreeMap::from_iter(covering).into_values().rev()
}

fn parse_key(key: &str) -> (String, &str) {
    let bare = key.split_once("://").map_or(key, |(_, rest)| rest);
    let (host, path) = bare.split_once('/').unwrap_or((bare, ""));
    let path = match path.split_once('/').unwrap_or((path, "")) {
        ("v1" | "v2", rest) => rest,
        _ => path,
    };
    (spelled(host), path)
}

fn spelled(host: &str) -> String {
    match host.to_ascii_lowercase().as_str() {
        DEFAULT_REGISTRY | "registry-1.docker.io" | "registry.hub.docker.com" => DOCKER_HUB,
        other => other,
    }
    .to_owned()
}

/// A `*` stands for part of one label, and never for a port.
fn covers_host(pattern: &str, host: &str) -> bool {
    let (patterns, labels) = (pattern.split('.'), host.split('.'));
    let covers = |(pattern, label): (&str, &str)| match pattern.split_once('*') {
        Some((start, end)) => (label.strip_prefix(start))
            .and_then(|rest| rest.strip_suffix(end))
            .is_some_and(|middle| !middle.contains(':')),
        None => pattern == label,
    };
    patterns.clone().count() == labels.clone().count() && patterns.zip(labels).all(covers)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn keyring(configs: &[Value], image: &str) -> Keyring {
        let bytes = configs.iter().map(|it| it.to_string().into_bytes().into());
        let image = Image::parse(image).unwrap().canonical();
        Keyring::new(&Logins(bytes.collect()), &image)
    }

    #[test]
    fn a_key_covers_only_its_own_host_port_and_path() {
        for (key, image, expected) in [
            ("https://index.docker.io/v1/", "nginx", true),
            ("docker.io", "registry-1.docker.io/a/b", true),
            ("docker.io", "docker.io.evil.example/a", false),
            ("http://R.example:5000/v2/", "r.example:5000/a", true),
            ("r.example:5000", "r.example:5001/a", false),
            ("r.example", "r.example:5000/a", false),
            ("r.example", "evil-r.example/a", false),
            ("r.example/team", "r.example/team/a", true),
            ("r.example/team", "r.example/other/a", false),
            ("*.example", "r.example/a", true),
            ("*.example", "a.r.example/a", false),
            ("r.*", "r.example:5000/a", false),
            ("", "r.example/a", false),
        ] {
            let legacy = json!({key: {"username": "u", "password": "p"}});
            for config in [json!({"auths": legacy}), legacy] {
                let found = keyring(&[config], image).logins.len();
                assert_eq!(found, usize::from(expected), "{key} for {image}");
            }
        }
    }

    #[test]
    fn logins_keep_their_order_and_a_helper_is_named() {
        let first = json!({"auths": {
            "r.example": {"auth": "YTpiYw=="}, "r.example/app": {"identitytoken": "t"}}});
        let second = json!({"credHelpers": {"r.example": "ecr-login"}, "auths": {
            "r.example": {}, "*.example": {"username": "a", "password": "bc"}}});
        let found = keyring(&[first, second.clone()], "r.example/app");
        assert_eq!(found.logins.len(), 2);
        assert_eq!(found.logins[0].identity_token.as_deref(), Some("t"));
        assert_eq!(found.logins[1].basic, basic_authorization("a", "bc"));
        assert!(found.unused.unwrap().contains("credential-ecr-login"));
        assert!(keyring(&[second], "other.example/app").unused.is_none());
    }
}
