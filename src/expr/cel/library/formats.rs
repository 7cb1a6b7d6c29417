//! Kubernetes' named string formats. The verdicts are the API server's; the wording is ours.

use base64::{Engine, prelude::BASE64_STANDARD};

use super::{Arguments, Function, Opaque, global, method, time, url};
use crate::expr::cel::types::Type as T;
use crate::expr::cel::value::{Val, ValResult};
use crate::k8s::names::{is_dns_label, is_dns_subdomain, is_label_value, is_qualified_name};

#[derive(Clone, Copy, Debug)]
pub(in crate::expr::cel) struct Format {
    name: &'static str,
    wanted: &'static str,
    holds: fn(&str) -> bool,
}

impl PartialEq for Format {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

/// Each format, and a `format.<name>()` for it.
macro_rules! formats {
    ($($name:literal, $wanted:literal, $holds:expr;)*) => {
        const FORMATS: &[Format] = &[$(Format { name: $name, wanted: $wanted, holds: $holds },)*];

        pub(super) const FUNCTIONS: &[Function] = &[
            global("format.named", &[T::String], T::Optional, |a| Val::optional(named(a.text(0)?))),
            method("validate", &[T::Format, T::String], T::Optional, validate).costing(24),
            $(global(concat!("format.", $name), &[], T::Format, |_| Ok(named($name).unwrap_or(Val::Null))),)*
        ];
    };
}

formats! {
    "dns1123Label", "a DNS label: up to 63 of a-z, 0-9 and inner '-'", is_dns_label;
    "dns1123Subdomain", "a DNS name: up to 253 of a-z, 0-9 and inner '-' and '.'", is_dns_subdomain;
    "dns1035Label", "a DNS label that starts with a letter", is_letter_label;
    "dns1123LabelPrefix", "the start of a DNS label", |text| is_dns_label(&completed(text));
    "dns1123SubdomainPrefix", "the start of a DNS name", |text| is_dns_subdomain(&completed(text));
    "dns1035LabelPrefix", "the start of a DNS label that starts with a letter", |text| is_letter_label(&completed(text));
    "qualifiedName", "a name of up to 63 characters, after an optional DNS name and '/'", is_qualified_name;
    "labelValue", "empty, or up to 63 letters, digits and inner '-', '_' and '.'", is_label_value;
    "uri", "an absolute URI or path", url::is_url;
    "uuid", "a UUID", is_uuid;
    "byte", "base64", |text| !text.is_empty() && BASE64_STANDARD.decode(text).is_ok();
    "date", "a date such as 2006-01-02", |text| time::parse(&format!("{text}T00:00:00Z")).is_some();
    "datetime", "an RFC 3339 time", |text| time::parse(&text.to_ascii_uppercase()).is_some();
}

fn named<'a>(name: &str) -> Option<Val<'a>> {
    let format = FORMATS.iter().find(|format| format.name == name)?;
    Some(Val::opaque(Opaque::Format(*format)))
}

/// None for a valid text, else the list of what is wrong with it.
fn validate<'a>(a: &Arguments<'_, 'a>) -> ValResult<'a> {
    let format = a.format(0)?;
    if (format.holds)(a.text(1)?) {
        return Ok(Val::NONE);
    }
    Val::optional(Some(
        a.texts([format!("must be {}", format.wanted).as_str()])?,
    ))
}

fn is_letter_label(text: &str) -> bool {
    is_dns_label(text) && text.starts_with(|c: char| c.is_ascii_lowercase())
}

/// A prefix may end in a dash, since more will follow.
fn completed(prefix: &str) -> String {
    match prefix.strip_suffix('-') {
        Some(start) if !start.is_empty() => format!("{start}a"),
        _ => prefix.to_owned(),
    }
}

/// The dashes are optional.
fn is_uuid(text: &str) -> bool {
    let rest = [8, 4, 4, 4, 12].into_iter().try_fold(text, |rest, length| {
        let rest = rest
            .strip_prefix('-')
            .filter(|_| length != 8)
            .unwrap_or(rest);
        let (group, rest) = rest.split_at_checked(length)?;
        group
            .bytes()
            .all(|byte| byte.is_ascii_hexdigit())
            .then_some(rest)
    });
    rest == Some("")
}
