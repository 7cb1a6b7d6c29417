//! The checks of the Pod Security Standards, up to Kubernetes 1.34.
//!
//! Each names what is allowed, so a value of the wrong type in an offline manifest is a violation.

use serde_json::Value;

use super::pod::{FieldCause, FieldError, FieldErrors, Pod, PodPart, get};
use crate::k8s::json::unquoted;
use crate::policy::pod_security::Control::{self, *};
use crate::policy::pod_security::Level;

type Find = for<'a> fn(&Pod<'a>) -> FieldErrors<'a>;

pub(super) struct PodCheck {
    pub(super) control: Control,
    pub(super) reason: &'static str,
    pub(super) find: Find,
    pub(super) level: Level,
    since: u32,
    linux_only: bool,
}

impl PodCheck {
    const fn baseline(control: Control, reason: &'static str, find: Find) -> Self {
        Self {
            control,
            reason,
            find,
            level: Level::Baseline,
            since: 0,
            linux_only: false,
        }
    }

    const fn restricted(control: Control, reason: &'static str, find: Find) -> Self {
        Self {
            level: Level::Restricted,
            ..Self::baseline(control, reason, find)
        }
    }

    const fn since(self, since: u32) -> Self {
        Self { since, ..self }
    }

    const fn linux_only(self) -> Self {
        Self {
            linux_only: true,
            ..self
        }
    }
}

/// In the order that messages list them.
const CHECKS: &[PodCheck] = &[
    PodCheck::restricted(
        PrivilegeEscalation,
        "allowPrivilegeEscalation != false",
        escalation,
    )
    .since(8)
    .linux_only(),
    PodCheck::baseline(AppArmor, "forbidden AppArmor profile", app_armor),
    PodCheck::baseline(Capabilities, "non-default capabilities", |pod| {
        let containers = pod.containers.iter();
        Vec::from_iter(containers.filter_map(|it| added_capabilities(*it, DEFAULT_CAPABILITIES)))
    }),
    PodCheck::restricted(Capabilities, "unrestricted capabilities", capabilities)
        .since(22)
        .linux_only(),
    PodCheck::baseline(HostNamespaces, "host namespaces", |pod| {
        let fields = ["hostNetwork", "hostPID", "hostIPC"].into_iter();
        Vec::from_iter(fields.filter_map(|field| pod.spec.unless(field, is_false)))
    }),
    PodCheck::baseline(HostPathVolumes, "hostPath volumes", host_paths),
    PodCheck::baseline(HostPorts, "hostPort", host_ports),
    PodCheck::baseline(HostProbes, "probe or lifecycle host", |pod| {
        let check = |path: &&str| pod.in_containers(path, |host| host == "");
        PROBE_HOSTS.iter().flat_map(check).collect()
    })
    .since(34),
    PodCheck::baseline(PrivilegedContainers, "privileged", |pod| {
        pod.in_containers("securityContext.privileged", is_false)
    }),
    PodCheck::baseline(ProcMount, "procMount", |pod| {
        pod.in_containers("securityContext.procMount", |mount| mount == "Default")
    }),
    PodCheck::restricted(VolumeTypes, "restricted volume types", volume_types),
    PodCheck::restricted(RunAsNonRoot, "runAsNonRoot != true", |pod| {
        pod.required("securityContext.runAsNonRoot", |value| value == true)
    }),
    PodCheck::restricted(RunAsNonRootUser, "runAsUser=0", |pod| {
        let is_not_root = |user: &Value| user.as_i64().is_some_and(|id| id != 0);
        pod.anywhere("securityContext.runAsUser", is_not_root)
    })
    .since(23),
    PodCheck::baseline(SeLinux, "seLinuxOptions", se_linux),
    PodCheck::baseline(Seccomp, "seccompProfile", seccomp_not_disabled),
    PodCheck::restricted(Seccomp, "seccompProfile", |pod| {
        pod.required(SECCOMP_TYPE, confined)
    })
    .since(19)
    .linux_only(),
    PodCheck::baseline(Sysctls, "forbidden sysctls", sysctls),
    PodCheck::baseline(HostProcess, "hostProcess", |pod| {
        pod.anywhere("securityContext.windowsOptions.hostProcess", is_false)
    }),
];

pub(super) fn applicable(level: Level, pod: &Pod) -> impl Iterator<Item = &'static PodCheck> {
    let windows = pod.since(25) && pod.spec.get("os.name").is_some_and(|os| os == "windows");
    CHECKS.iter().filter(move |check| {
        check.level <= level && pod.since(check.since) && !(check.linux_only && windows)
    })
}

const DEFAULT_CAPABILITIES: &[&str] = &[
    "AUDIT_WRITE",
    "CHOWN",
    "DAC_OVERRIDE",
    "FOWNER",
    "FSETID",
    "KILL",
    "MKNOD",
    "NET_BIND_SERVICE",
    "SETFCAP",
    "SETGID",
    "SETPCAP",
    "SETUID",
    "SYS_CHROOT",
];

/// Each with the minor version that made it safe.
const SAFE_SYSCTLS: &[(&str, u32)] = &[
    ("kernel.shm_rmid_forced", 0),
    ("net.ipv4.ip_local_port_range", 0),
    ("net.ipv4.ip_unprivileged_port_start", 0),
    ("net.ipv4.ping_group_range", 0),
    ("net.ipv4.tcp_syncookies", 0),
    ("net.ipv4.ip_local_reserved_ports", 27),
    ("net.ipv4.tcp_fin_timeout", 29),
    ("net.ipv4.tcp_keepalive_intvl", 29),
    ("net.ipv4.tcp_keepalive_probes", 29),
    ("net.ipv4.tcp_keepalive_time", 29),
    ("net.ipv4.tcp_rmem", 32),
    ("net.ipv4.tcp_wmem", 32),
];

const SE_LINUX_TYPES: &[(&str, u32)] = &[
    ("", 0),
    ("container_t", 0),
    ("container_init_t", 0),
    ("container_kvm_t", 0),
    ("container_engine_t", 31),
];

const SAFE_VOLUMES: &[&str] = &[
    "configMap",
    "csi",
    "downwardAPI",
    "emptyDir",
    "ephemeral",
    "image",
    "persistentVolumeClaim",
    "projected",
    "secret",
];

const PROBE_HOSTS: &[&str] = &[
    "livenessProbe.httpGet.host",
    "livenessProbe.tcpSocket.host",
    "readinessProbe.httpGet.host",
    "readinessProbe.tcpSocket.host",
    "startupProbe.httpGet.host",
    "startupProbe.tcpSocket.host",
    "lifecycle.postStart.httpGet.host",
    "lifecycle.postStart.tcpSocket.host",
    "lifecycle.preStop.httpGet.host",
    "lifecycle.preStop.tcpSocket.host",
];

const SECCOMP_TYPE: &str = "securityContext.seccompProfile.type";

fn one_of(value: &Value, allowed: &[&str]) -> bool {
    value.as_str().is_some_and(|text| allowed.contains(&text))
}

fn allowed_by_now(pod: &Pod, value: &Value, allowed: &[(&str, u32)]) -> bool {
    allowed
        .iter()
        .any(|(name, since)| value == name && pod.since(*since))
}

fn is_false(value: &Value) -> bool {
    value == false
}

fn confined(profile_type: &Value) -> bool {
    one_of(profile_type, &["RuntimeDefault", "Localhost"])
}

fn local_profile(annotation: &Value) -> bool {
    annotation
        .as_str()
        .is_some_and(|profile| profile.starts_with("localhost/"))
}

fn escalation<'a>(pod: &Pod<'a>) -> FieldErrors<'a> {
    const PATH: &str = "securityContext.allowPrivilegeEscalation";
    let check = |it: &PodPart<'a>| match (it.get("securityContext"), it.get(PATH)) {
        (None, _) => Some(it.error(PATH, FieldCause::Missing)),
        (_, None) => Some(it.error(PATH, FieldCause::Value("nil".to_owned()))),
        _ => it.unless(PATH, is_false),
    };
    pod.containers.iter().filter_map(check).collect()
}

fn app_armor<'a>(pod: &Pod<'a>) -> FieldErrors<'a> {
    let mut out = pod.anywhere("securityContext.appArmorProfile.type", confined);
    for (key, profile) in pod.annotations() {
        if key.starts_with("container.apparmor.security.beta.kubernetes.io/")
            && !(one_of(profile, &["", "runtime/default"]) || local_profile(profile))
        {
            out.push(FieldError::annotation(key, profile));
        }
    }
    out
}

fn added_capabilities<'a>(container: PodPart<'a>, allowed: &[&str]) -> Option<FieldError<'a>> {
    const PATH: &str = "securityContext.capabilities.add";
    let added = container.items(PATH).filter(|(_, it)| !one_of(it, allowed));
    let mut names: Vec<_> = added.map(|(_, name)| unquoted(name)).collect();
    if names.is_empty() {
        return container.unless(PATH, Value::is_array);
    }
    names.sort_unstable();
    names.dedup();
    Some(container.error(PATH, FieldCause::Values(names)))
}

fn capabilities<'a>(pod: &Pod<'a>) -> FieldErrors<'a> {
    const PATH: &str = "securityContext.capabilities.drop";
    let mut out = Vec::new();
    for container in &pod.containers {
        if !container.items(PATH).any(|(_, name)| name == "ALL") {
            let mut names = Vec::from_iter(container.items(PATH).map(|(_, name)| unquoted(name)));
            names.sort_unstable();
            let cause = match names.is_empty() {
                true => FieldCause::Missing,
                false => FieldCause::Values(names),
            };
            out.push(container.error(PATH, cause));
        }
        out.extend(added_capabilities(*container, &["NET_BIND_SERVICE"]));
    }
    out
}

fn host_paths<'a>(pod: &Pod<'a>) -> FieldErrors<'a> {
    let check = |(index, volume)| {
        let path = get(get(volume, "hostPath")?, "path").map(unquoted);
        let field = format!("volumes[{index}].hostPath");
        Some((pod.spec).error(field, FieldCause::Value(path.unwrap_or_default())))
    };
    pod.spec.items("volumes").filter_map(check).collect()
}

fn host_ports<'a>(pod: &Pod<'a>) -> FieldErrors<'a> {
    let mut out = Vec::new();
    for container in &pod.containers {
        for (index, port) in container.items("ports") {
            if let Some(number) = get(port, "hostPort").filter(|number| **number != 0) {
                let field = format!("ports[{index}].hostPort");
                out.push(container.error(field, FieldCause::Value(unquoted(number))));
            }
        }
    }
    out
}

fn volume_types<'a>(pod: &Pod<'a>) -> FieldErrors<'a> {
    let mut out = Vec::new();
    for (index, volume) in pod.spec.items("volumes") {
        for (source, value) in volume.as_object().into_iter().flatten() {
            if source != "name" && !value.is_null() && !SAFE_VOLUMES.contains(&source.as_str()) {
                let field = format!("volumes[{index}].{source}");
                out.push(pod.spec.error(field, FieldCause::Present));
            }
        }
    }
    out
}

fn se_linux<'a>(pod: &Pod<'a>) -> FieldErrors<'a> {
    let is_known_type = |name: &Value| allowed_by_now(pod, name, SE_LINUX_TYPES);
    let mut out = Vec::new();
    for part in pod.parts() {
        out.extend(part.unless("securityContext.seLinuxOptions.type", is_known_type));
        out.extend(part.unless("securityContext.seLinuxOptions.user", |user| user == ""));
        out.extend(part.unless("securityContext.seLinuxOptions.role", |role| role == ""));
    }
    out
}

fn seccomp_not_disabled<'a>(pod: &Pod<'a>) -> FieldErrors<'a> {
    if pod.since(19) {
        return pod.anywhere(SECCOMP_TYPE, confined);
    }
    let names = || pod.containers.iter().filter_map(|it| it.get("name"));
    let check = |(key, profile): (&String, &Value)| {
        let container = key.strip_prefix("container.seccomp.security.alpha.kubernetes.io/");
        let applies = key == "seccomp.security.alpha.kubernetes.io/pod"
            || container.is_some_and(|container| names().any(|name| name == container));
        let is_safe =
            one_of(profile, &["runtime/default", "docker/default"]) || local_profile(profile);
        (applies && !is_safe).then(|| FieldError::annotation(key, profile))
    };
    pod.annotations().filter_map(check).collect()
}

fn sysctls<'a>(pod: &Pod<'a>) -> FieldErrors<'a> {
    let mut out = Vec::new();
    for (index, sysctl) in pod.spec.items("securityContext.sysctls") {
        let name = sysctl.get("name").unwrap_or(&Value::Null);
        if !allowed_by_now(pod, name, SAFE_SYSCTLS) {
            let field = format!("securityContext.sysctls[{index}].name");
            out.push(pod.spec.error(field, FieldCause::Value(unquoted(name))));
        }
    }
    out
}
