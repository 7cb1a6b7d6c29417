//! `validate.podSecurity`, and the exclusions that it shares with PolicyExceptions.

use std::fmt;

use serde_json::Value;

use self::Control::*;
use self::ControlScope::*;
use super::reader::{Node, PolicyReader};
use crate::expr::glob::Glob;
use crate::k8s::json::{is_scalar, unquoted};
use crate::k8s::pointer::text;

#[derive(Clone, Debug)]
pub(crate) struct PodSecurity {
    pub(crate) level: Level,
    pub(crate) version: Version,
    pub(crate) exclude: Vec<Exclusion>,
}

/// Each level includes the checks of those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Level {
    Privileged,
    Baseline,
    Restricted,
}

/// The Kubernetes release whose edition of the standards applies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Version {
    Minor(u32),
    Latest,
}

/// Waives a control: its Pod-level fields without `images`, its container-level fields with them.
#[derive(Clone, Debug)]
pub(crate) struct Exclusion {
    pub(crate) control: Control,
    pub(crate) images: Vec<Glob>,
    /// Narrows the waiver to one field, written with `[*]` for each index.
    pub(crate) restricted_field: Option<String>,
    pub(crate) values: Vec<Glob>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Control {
    AppArmor,
    Capabilities,
    HostNamespaces,
    HostPathVolumes,
    HostPorts,
    HostProbes,
    HostProcess,
    PrivilegeEscalation,
    PrivilegedContainers,
    ProcMount,
    RunAsNonRoot,
    RunAsNonRootUser,
    SeLinux,
    Seccomp,
    Sysctls,
    VolumeTypes,
}

/// Where a control's fields are.
#[derive(Clone, Copy)]
enum ControlScope {
    Pod,
    Containers,
    Both,
}

const CONTROLS: &[(&str, Control, ControlScope)] = &[
    ("AppArmor", AppArmor, Both),
    ("Capabilities", Capabilities, Containers),
    ("Host Namespaces", HostNamespaces, Pod),
    ("HostPath Volumes", HostPathVolumes, Pod),
    ("Host Ports", HostPorts, Containers),
    ("Host Probes / Lifecycle Hooks", HostProbes, Containers),
    ("HostProcess", HostProcess, Both),
    ("Privilege Escalation", PrivilegeEscalation, Containers),
    ("Privileged Containers", PrivilegedContainers, Containers),
    ("/proc Mount Type", ProcMount, Containers),
    ("Running as Non-root", RunAsNonRoot, Both),
    ("Running as Non-root user", RunAsNonRootUser, Both),
    ("SELinux", SeLinux, Both),
    ("Seccomp", Seccomp, Both),
    ("Sysctls", Sysctls, Pod),
    ("Volume Types", VolumeTypes, Pod),
];

impl Control {
    /// As the standards title it.
    pub(crate) fn name(self) -> &'static str {
        let found = CONTROLS.iter().find(|(_, control, _)| *control == self);
        found.map_or("", |(name, ..)| name)
    }
}

impl PolicyReader {
    pub(super) fn as_pod_security(&mut self, node: &Node) -> Option<PodSecurity> {
        self.pod_security_fields(node, &["level", "version", "exclude"]);
        let mut levels = [Level::Privileged, Level::Baseline, Level::Restricted].into_iter();
        let level = levels.find(|level| level.to_string() == text(node.value, "/level"));
        if level.is_none() {
            let message = "must be privileged, baseline or restricted";
            self.broken(&node.path_to("level"), message);
        }
        let version = node.get("version").map_or(Some(Version::Latest), |found| {
            let version = found.value.as_str().and_then(Version::parse);
            version.or_else(|| self.invalid(&found, "must be latest or a release such as v1.34"))
        });
        let exclude = self.pod_security_exclusions(node, "exclude");
        Some(PodSecurity {
            level: level?,
            version: version?,
            exclude,
        })
    }

    pub(super) fn pod_security_exclusions(&mut self, parent: &Node, key: &str) -> Vec<Exclusion> {
        if let Some(found) = parent.get(key).filter(|found| !found.value.is_array()) {
            self.broken(&found.path, "must be a list");
            return Vec::new();
        }
        self.each(parent, key, Self::as_exclusion)
    }

    fn as_exclusion(&mut self, node: &Node) -> Option<Exclusion> {
        let known = ["controlName", "images", "restrictedField", "values"];
        self.pod_security_fields(node, &known);
        let [images, values] = ["images", "values"].map(|key| self.scalar_globs(node, key));
        let mut report = |key, message: &str| self.broken(&node.path_to(key), message);
        if node
            .get("restrictedField")
            .is_some_and(|found| !found.value.is_string())
        {
            report("restrictedField", "must be a string");
        }
        let field = text(node.value, "/restrictedField");
        match (field.is_empty(), values.is_empty()) {
            (false, true) => report("values", "values is required when restrictedField is given"),
            (true, false) => report(
                "restrictedField",
                "restrictedField is required when values are given",
            ),
            _ => {}
        }
        let name = text(node.value, "/controlName");
        let Some(&(_, control, scope)) = CONTROLS.iter().find(|(known, ..)| *known == name) else {
            let names: Vec<_> = CONTROLS.iter().map(|(name, ..)| *name).collect();
            let fix = advice(name, &names);
            report("controlName", &format!("{name:?} is not a control; {fix}"));
            return None;
        };
        match (scope, images.is_empty()) {
            (Containers, true) => report(
                "images",
                &format!(
                    "exclude.images must be specified for the container level control {name}; use [\"*\"] for every image"
                ),
            ),
            (Pod, false) => report(
                "images",
                &format!("exclude.images must not be specified for the pod level control {name}"),
            ),
            _ => {}
        }
        Some(Exclusion {
            control,
            images,
            // The standards quote annotation keys; the paths of field errors do not.
            restricted_field: (!field.is_empty()).then(|| field.replace('"', "")),
            values,
        })
    }

    /// Numbers and booleans count as their text.
    fn scalar_globs(&mut self, parent: &Node, key: &str) -> Vec<Glob> {
        let Some(list) = parent.get(key) else {
            return Vec::new();
        };
        let glob = |it: &Value| (is_scalar(it) && !it.is_null()).then(|| Glob::new(&unquoted(it)));
        let globs = list
            .value
            .as_array()
            .and_then(|items| items.iter().map(glob).collect());
        let globs = globs.or_else(|| self.invalid(&list, "must be a list of strings"));
        globs.unwrap_or_default()
    }

    fn pod_security_fields(&mut self, node: &Node, known: &[&str]) {
        for (key, _) in node.value.as_object().into_iter().flatten() {
            if !known.contains(&key.as_str()) {
                let message = format!("unknown field; {}", advice(key, known));
                self.broken(&node.path_to(key), message);
            }
        }
    }
}

impl Version {
    fn parse(text: &str) -> Option<Self> {
        match text {
            "latest" | "" => Some(Self::Latest),
            _ => text.strip_prefix("v1.")?.parse().ok().map(Self::Minor),
        }
    }
}

fn advice(written: &str, known: &[&str]) -> String {
    let written = written.to_lowercase();
    let distance = |name: &str| strsim::damerau_levenshtein(&written, &name.to_lowercase());
    match known.iter().map(|name| (distance(name), name)).min() {
        Some((0..=3, name)) => format!("did you mean {name:?}?"),
        _ => format!("use one of: {}", known.join(", ")),
    }
}

impl fmt::Display for Level {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Privileged => "privileged",
            Self::Baseline => "baseline",
            Self::Restricted => "restricted",
        })
    }
}

impl fmt::Display for Version {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Minor(minor) => write!(out, "v1.{minor}"),
            Self::Latest => out.write_str("latest"),
        }
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use serde_json::json;

    use super::*;
    use crate::policy::reader::LoadedFrom;
    use crate::policy::{Key, Options, PolicyKind};

    /// A `podSecurity` block, or each problem in it with its field.
    pub(crate) fn parse(block: &Value) -> Result<PodSecurity, Vec<(String, String)>> {
        let key = Key::of(PolicyKind::ClusterPolicy, &Value::Null);
        let mut reader = PolicyReader::new(key, LoadedFrom::File, Options::default());
        let parsed = reader.as_pod_security(&Node::root(block));
        let problems = Vec::from_iter(reader.problems.into_iter().map(|it| (it.field, it.message)));
        parsed.filter(|_| problems.is_empty()).ok_or(problems)
    }

    #[test]
    fn the_version_defaults_to_latest() {
        for (written, shown) in [(json!(null), "latest"), (json!("v1.29"), "v1.29")] {
            let rule = parse(&json!({"level": "baseline", "version": written})).unwrap();
            assert_eq!(
                format!("{}:{}", rule.level, rule.version),
                format!("baseline:{shown}")
            );
        }
    }

    #[test]
    fn every_problem_is_reported_with_its_field() {
        let problems = parse(
            &json!({"level": "strict", "version": 1.29, "exlude": [], "exclude": [
                {"controlName": "Capabilities"},
                {"controlName": "Sysctls", "images": ["*"]},
                {"controlName": "seccomp"},
                {"controlName": "Seccomp", "restrictedField": "spec.x"},
                {"controlName": "Seccomp", "values": ["x"]},
                {"controlName": "Seccomp", "images": "nginx"},
            ]}),
        )
        .unwrap_err();
        let expected = [
            ("exlude", "did you mean \"exclude\"?"),
            ("level", "privileged, baseline or restricted"),
            ("version", "such as v1.34"),
            ("exclude[0].images", "must be specified"),
            ("exclude[1].images", "must not be specified"),
            ("exclude[2].controlName", "did you mean \"Seccomp\"?"),
            ("exclude[3].values", "values is required"),
            ("exclude[4].restrictedField", "restrictedField is required"),
            ("exclude[5].images", "must be a list of strings"),
        ];
        assert_eq!(problems.len(), expected.len(), "{problems:?}");
        for ((field, problem), (wanted_field, wanted)) in problems.iter().zip(expected) {
            assert_eq!(field, wanted_field);
            assert!(problem.contains(wanted), "{field}: {problem}");
        }
    }
}
