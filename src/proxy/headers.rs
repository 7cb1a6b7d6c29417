//! Headers that a proxy must drop or add.

use std::net::IpAddr;

use http::header::{CONNECTION, CONTENT_LENGTH, TRANSFER_ENCODING, UPGRADE, WARNING};
use http::{HeaderMap, HeaderName, HeaderValue};

pub(super) const JSON: HeaderValue = HeaderValue::from_static("application/json");
const HOP_BY_HOP: [&str; 9] = [
    "connection",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];
pub(super) static FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
const WARNING_START: &str = "299 - \"";

/// The comma-separated entries of every `name` header.
pub(super) fn entries<'a>(
    headers: &'a HeaderMap,
    name: &HeaderName,
) -> impl Iterator<Item = &'a [u8]> + use<'a> {
    let values = headers.get_all(name).into_iter();
    values
        .flat_map(|value| value.as_bytes().split(|byte| *byte == b','))
        .map(<[u8]>::trim_ascii)
}

/// Drops what concerns one connection only, except a request for, or consent to, an upgrade.
pub(super) fn drop_hop_by_hop(headers: &mut HeaderMap) {
    let named: Vec<HeaderName> = entries(headers, &CONNECTION)
        .filter_map(|name| HeaderName::from_bytes(name).ok())
        .collect();
    let upgrade = headers
        .get(UPGRADE)
        .filter(|_| named.contains(&UPGRADE))
        .cloned();
    if headers.contains_key(TRANSFER_ENCODING) {
        headers.remove(CONTENT_LENGTH);
    }
    remove_where(headers, |name| {
        named.contains(name) || HOP_BY_HOP.contains(&name.as_str())
    });
    if let Some(protocol) = upgrade {
        headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
        headers.insert(UPGRADE, protocol);
    }
}

pub(super) fn remove_where(headers: &mut HeaderMap, unwanted: impl Fn(&HeaderName) -> bool) {
    let names: Vec<HeaderName> = headers
        .keys()
        .filter(|name| unwanted(name))
        .cloned()
        .collect();
    for name in names {
        headers.remove(name);
    }
}

/// Lets the audit log show where a request came from.
pub(super) fn note_client(headers: &mut HeaderMap, client: IpAddr) {
    let client = client.to_canonical().to_string();
    let mut chain: Vec<&[u8]> = entries(headers, &FORWARDED_FOR).collect();
    chain.push(client.as_bytes());
    if let Ok(value) = HeaderValue::from_bytes(&chain.join(&b", "[..])) {
        headers.insert(&FORWARDED_FOR, value);
    }
}

/// Adds warnings in the form that kubectl prints, within one budget with those already there.
pub(super) fn add_warnings(headers: &mut HeaderMap, warnings: &[String]) {
    if warnings.is_empty() {
        return;
    }
    let present = warnings_in(headers);
    headers.remove(WARNING);
    for text in crate::k8s::warnings::merge(&present, warnings) {
        let quoted = text.replace('\\', "\\\\").replace('"', "\\\"");
        if let Ok(value) = HeaderValue::from_bytes(format!("{WARNING_START}{quoted}\"").as_bytes())
        {
            headers.append(WARNING, value);
        }
    }
}

pub(super) fn warnings_in(headers: &HeaderMap) -> Vec<String> {
    headers.get_all(WARNING).iter().map(warning_text).collect()
}

/// A header in another form than the API server's is taken whole, so nothing of it is lost.
fn warning_text(value: &HeaderValue) -> String {
    let value = String::from_utf8_lossy(value.as_bytes());
    let quoted = value.strip_prefix(WARNING_START);
    let Some(quoted) = quoted.and_then(|rest| rest.strip_suffix('"')) else {
        return value.into_owned();
    };
    let mut chars = quoted.chars();
    let unescaped = || match chars.next()? {
        '\\' => chars.next(),
        plain => Some(plain),
    };
    std::iter::from_fn(unescaped).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn map(pairs: &[(&'static str, &'static str)]) -> HeaderMap {
        let typed = |&(name, value)| {
            (
                HeaderName::from_static(name),
                HeaderValue::from_static(value),
            )
        };
        pairs.iter().map(typed).collect()
    }

    #[test]
    fn what_connection_names_is_dropped_and_an_upgrade_survives() {
        let mut headers = map(&[
            ("connection", "keep-alive, Impersonate-User"),
            ("connection", "UPGRADE"),
            ("impersonate-user", "admin"),
            ("upgrade", "SPDY/3.1"),
            ("te", "trailers"),
            ("accept", "*/*"),
        ]);
        drop_hop_by_hop(&mut headers);
        assert_eq!(
            headers,
            map(&[
                ("connection", "Upgrade"),
                ("upgrade", "SPDY/3.1"),
                ("accept", "*/*")
            ])
        );
    }

    #[test]
    fn the_client_ends_the_chain_that_it_sent() {
        for (sent, expected) in [
            (&[][..], "10.0.0.3"),
            (
                &[("x-forwarded-for", "a,b"), ("x-forwarded-for", "c")],
                "a, b, c, 10.0.0.3",
            ),
        ] {
            let mut headers = map(sent);
            note_client(&mut headers, "::ffff:10.0.0.3".parse().unwrap());
            assert_eq!(headers, map(&[("x-forwarded-for", expected)]));
        }
    }

    #[test]
    fn warnings_are_quoted_on_one_line_and_not_repeated() {
        let mut headers = HeaderMap::new();
        let warning = "say \"no\"\r\nto C:\\".to_owned();
        add_warnings(&mut headers, &[warning.clone(), warning.clone()]);
        add_warnings(&mut headers, &[warning]);
        assert_eq!(
            headers,
            map(&[("warning", r#"299 - "say \"no\"  to C:\\""#)])
        );
    }
}
