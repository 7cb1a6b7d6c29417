//! Container image references, with Kyverno's defaults.

pub(crate) mod registries;
pub(crate) mod signatures;

use crate::k8s::support::excerpt;

pub(crate) const DEFAULT_REGISTRY: &str = "docker.io";
/// How registry clients spell it.
pub(crate) const DOCKER_HUB: &str = "index.docker.io";

/// The parts of a reference. `tag` and `digest` are empty when absent.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Image {
    pub(crate) registry: String,
    /// Without the `library/` that Docker would add.
    pub(crate) path: String,
    /// The last segment of the path.
    pub(crate) name: String,
    /// `latest` when the reference has neither tag nor digest.
    pub(crate) tag: String,
    pub(crate) digest: String,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("bad image \"{reference}\": invalid {part}")]
pub(crate) struct ImageError {
    reference: String,
    part: &'static str,
}

impl Image {
    pub(crate) fn parse(reference: &str) -> Result<Self, ImageError> {
        let (named, digest) = split(reference, '@');
        let (registry, tagged) = match named.split_once('/') {
            Some((first, rest)) if names_a_registry(first) => (first, rest),
            _ => (DEFAULT_REGISTRY, named),
        };
        let (path, tag) = split(tagged, ':');
        let checks = [
            ("registry", is_registry(registry)),
            (
                "repository name",
                path.len() <= 255 && path.split('/').all(is_path_segment),
            ),
            ("tag", tag.is_none_or(is_tag)),
            ("digest", digest.is_none_or(is_digest)),
        ];
        if let Some((part, _)) = checks.into_iter().find(|(_, valid)| !valid) {
            let reference = excerpt(reference, 300);
            return Err(ImageError { reference, part });
        }
        Ok(Self {
            registry: registry.to_owned(),
            path: path.to_owned(),
            name: path.rsplit('/').next().unwrap_or(path).to_owned(),
            tag: tag
                .unwrap_or(if digest.is_some() { "" } else { "latest" })
                .to_owned(),
            digest: digest.unwrap_or_default().to_owned(),
        })
    }

    /// The full reference, by digest if there is one.
    pub(crate) fn reference(&self) -> String {
        if self.digest.is_empty() {
            self.reference_with_tag()
        } else {
            format!("{}/{}@{}", self.registry, self.path, self.digest)
        }
    }

    pub(crate) fn reference_with_tag(&self) -> String {
        format!("{}/{}:{}", self.registry, self.path, self.tag)
    }

    /// The same image as a registry client names it, with Docker Hub's host and `library/`.
    pub(crate) fn canonical(mut self) -> Self {
        if matches!(self.registry.as_str(), DEFAULT_REGISTRY | DOCKER_HUB) {
            DOCKER_HUB.clone_into(&mut self.registry);
            if !self.path.contains('/') {
                self.path.insert_str(0, "library/");
            }
        }
        self
    }
}

fn split(text: &str, separator: char) -> (&str, Option<&str>) {
    text.split_once(separator)
        .map_or((text, None), |(before, after)| (before, Some(after)))
}

fn names_a_registry(segment: &str) -> bool {
    segment == "localhost" || segment.contains(['.', ':']) || segment.contains(char::is_uppercase)
}

fn made_of(text: &str, allowed: impl Fn(u8) -> bool) -> bool {
    !text.is_empty() && text.bytes().all(allowed)
}

fn is_registry(text: &str) -> bool {
    let host = match text.rsplit_once(':') {
        Some((host, port)) if made_of(port, |byte| byte.is_ascii_digit()) => host,
        _ => text,
    };
    match host
        .strip_prefix('[')
        .and_then(|rest| rest.strip_suffix(']'))
    {
        Some(address) => made_of(address, |byte| byte.is_ascii_hexdigit() || byte == b':'),
        None => host.split('.').all(|label| {
            made_of(label, |byte| byte.is_ascii_alphanumeric() || byte == b'-')
                && label.trim_matches('-') == label
        }),
    }
}

fn is_path_segment(text: &str) -> bool {
    let plain = |character: char| character.is_ascii_lowercase() || character.is_ascii_digit();
    let separator =
        |run: &str| matches!(run, "." | "_" | "__") || run.bytes().all(|byte| byte == b'-');
    text.starts_with(plain) && text.ends_with(plain) && text.split(plain).all(separator)
}

pub(crate) fn is_tag(text: &str) -> bool {
    text.len() <= 128
        && !text.starts_with(['.', '-'])
        && made_of(text, |byte| {
            byte.is_ascii_alphanumeric() || b"_.-".contains(&byte)
        })
}

pub(crate) fn is_digest(text: &str) -> bool {
    let Some((algorithm, hex)) = text.split_once(':') else {
        return false;
    };
    matches!(
        (algorithm, hex.len()),
        ("sha256", 64) | ("sha384", 96) | ("sha512", 128)
    ) && made_of(hex, |byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fills_in_the_registry_and_tag() {
        for (text, registry, path, name, tag) in [
            ("nginx", "docker.io", "nginx", "nginx", "latest"),
            ("nginx:1.27", "docker.io", "nginx", "nginx", "1.27"),
            ("team/a__b:v1", "docker.io", "team/a__b", "a__b", "v1"),
            ("localhost/app", "localhost", "app", "app", "latest"),
            ("Corp/app", "Corp", "app", "app", "latest"),
            ("r.example:5000/a/b:c", "r.example:5000", "a/b", "b", "c"),
            ("[::1]:5000/app", "[::1]:5000", "app", "app", "latest"),
        ] {
            let image = Image::parse(text).unwrap();
            let found = [&image.registry, &image.path, &image.name, &image.tag];
            assert_eq!(found, [registry, path, name, tag]);
            assert_eq!(image.reference(), format!("{registry}/{path}:{tag}"));
        }
    }

    #[test]
    fn a_digest_outranks_the_tag() {
        let digest = format!("sha256:{}", "ab".repeat(32));
        assert_eq!(Image::parse(&format!("app@{digest}")).unwrap().tag, "");
        let image = Image::parse(&format!("app:v1@{digest}")).unwrap();
        assert_eq!(image.reference(), format!("docker.io/app@{digest}"));
        assert_eq!(image.reference_with_tag(), "docker.io/app:v1");
    }

    #[test]
    fn names_the_invalid_part() {
        for (text, part) in [
            ("", "repository name"),
            ("Nginx", "repository name"),
            ("a..b", "repository name"),
            ("r.example//app", "repository name"),
            ("-r.example/app", "registry"),
            ("app:", "tag"),
            ("app:a b", "tag"),
            ("app@sha256:abc", "digest"),
        ] {
            assert_eq!(Image::parse(text).unwrap_err().part, part, "{text}");
        }
    }
}
