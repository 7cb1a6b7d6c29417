//! Finds the fields of a Pod that break a restriction.

use serde_json::Value;

use super::pod::{FieldCause, FieldError, FieldErrors, Pod, PodPart, get};
use super::standards::{
    ADDED, Allowed, DROPPED, LOCAL_PROFILE, PodParts, Restriction, UNSET, allowed_by,
};
use crate::k8s::json::unquoted;

impl<'a> Pod<'a> {
    pub(super) fn find(&self, restriction: &Restriction, out: &mut FieldErrors<'a>) {
        match *restriction {
            Restriction::Field(parts, fields) => {
                for part in self.parts(parts) {
                    out.extend(
                        fields
                            .iter()
                            .filter_map(|&(path, allowed)| self.field(part, path, allowed)),
                    );
                }
            }
            Restriction::Inherited(path, allowed) => {
                out.extend(
                    self.parts(PodParts::Both)
                        .filter_map(|it| self.field(it, path, allowed)),
                );
                if self.spec.get(path).is_none() {
                    let unset = self.containers.iter().filter(|it| it.get(path).is_none());
                    out.extend(unset.map(|container| container.error(path, FieldCause::Missing)));
                }
            }
            Restriction::Explicit(path, allowed) => {
                let check = |it: PodPart<'a>| match (it.get("securityContext"), it.get(path)) {
                    (None, _) => Some(it.error(path, FieldCause::Missing)),
                    (_, None) => Some(it.error(path, FieldCause::Value(UNSET.to_owned()))),
                    _ => self.field(it, path, allowed),
                };
                out.extend(self.parts(PodParts::Containers).filter_map(check));
            }
            Restriction::CapabilityLists { may_add, drops_all } => {
                for container in self.parts(PodParts::Containers) {
                    out.extend(drops_all.then(|| kept_capabilities(container)).flatten());
                    out.extend(self.added_capabilities(container, may_add));
                }
            }
            Restriction::Element {
                parts,
                list,
                key,
                allowed,
                may_be_unset,
            } => {
                for part in self.parts(parts) {
                    for (index, element) in part.items(list) {
                        let value = element.get(key).unwrap_or(&Value::Null);
                        if !(may_be_unset && value.is_null() || self.allows(allowed, value)) {
                            let field = format!("{list}[{index}].{key}");
                            out.push(part.error(field, FieldCause::Value(unquoted(value))));
                        }
                    }
                }
            }
            Restriction::NoHostPath => out.extend(self.host_paths()),
            Restriction::VolumeSources(safe) => self.volume_sources(safe, out),
            Restriction::Annotations(prefix, allowed) => {
                out.extend(self.in_annotations(|key| key.starts_with(prefix), allowed));
            }
            Restriction::PartAnnotations {
                pod,
                container,
                allowed,
            } => {
                let names = || self.containers.iter().filter_map(|it| it.get("name"));
                let is_name = |text: &str| names().any(|name| name == text);
                let applies =
                    |key: &str| key == pod || key.strip_prefix(container).is_some_and(is_name);
                out.extend(self.in_annotations(applies, allowed));
            }
        }
    }

    fn allows(&self, allowed: Allowed, value: &Value) -> bool {
        let text = value.as_str();
        match allowed {
            Allowed::Flag(flag) => value == flag,
            Allowed::Zero => value == 0,
            Allowed::NonZero => value.as_i64().is_some_and(|number| number != 0),
            Allowed::Texts(texts) => text.is_some_and(|text| texts.contains(&text)),
            Allowed::TextsSince(texts) => allowed_by(self.version, texts).any(|it| value == it),
            Allowed::Profiles(texts) => {
                text.is_some_and(|text| texts.contains(&text) || text.starts_with(LOCAL_PROFILE))
            }
        }
    }

    fn field(&self, part: PodPart<'a>, path: &str, allowed: Allowed) -> Option<FieldError<'a>> {
        part.unless(path, |value| self.allows(allowed, value))
    }

    fn in_annotations(
        &self,
        applies: impl Fn(&str) -> bool,
        allowed: Allowed,
    ) -> impl Iterator<Item = FieldError<'a>> {
        self.annotations()
            .filter(move |(key, value)| applies(key) && !self.allows(allowed, value))
            .map(|(key, value)| FieldError::annotation(key, value))
    }

    fn added_capabilities(
        &self,
        container: PodPart<'a>,
        allowed: Allowed,
    ) -> Option<FieldError<'a>> {
        let added = container
            .items(ADDED)
            .filter(|(_, it)| !self.allows(allowed, it));
        let mut names: Vec<_> = added.map(|(_, name)| unquoted(name)).collect();
        if names.is_empty() {
            return container.unless(ADDED, Value::is_array);
        }
        names.sort_unstable();
        names.dedup();
        Some(container.error(ADDED, FieldCause::Values(names)))
    }

    fn host_paths(&self) -> impl Iterator<Item = FieldError<'a>> {
        let check = |(index, volume)| {
            let path = get(get(volume, "hostPath")?, "path").map(unquoted);
            let field = format!("volumes[{index}].hostPath");
            Some((self.spec).error(field, FieldCause::Value(path.unwrap_or_default())))
        };
        self.spec.items("volumes").filter_map(check)
    }

    fn volume_sources(&self, safe: &[&str], out: &mut FieldErrors<'a>) {
        for (index, volume) in self.spec.items("volumes") {
            for (source, value) in volume.as_object().into_iter().flatten() {
                if source != "name" && !value.is_null() && !safe.contains(&source.as_str()) {
                    let field = format!("volumes[{index}].{source}");
                    out.push(self.spec.error(field, FieldCause::Present));
                }
            }
        }
    }
}

fn kept_capabilities(container: PodPart<'_>) -> Option<FieldError<'_>> {
    if container.items(DROPPED).any(|(_, name)| name == "ALL") {
        return None;
    }
    let mut names = Vec::from_iter(container.items(DROPPED).map(|(_, name)| unquoted(name)));
    names.sort_unstable();
    let cause = match names.is_empty() {
        true => FieldCause::Missing,
        false => FieldCause::Values(names),
    };
    Some(container.error(DROPPED, cause))
}
