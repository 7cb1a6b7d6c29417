//! The Pod Security Standards, up to Kubernetes 1.34, as data for the engine and for native policies.
//!
//! Each check names what is allowed, so a value of the wrong type is a violation.

use self::PodParts::*;
use self::Restriction::*;
use crate::policy::pod_security::Control::{self, *};
use crate::policy::pod_security::{Level, PodSecurity, Version};

pub(crate) struct PodCheck {
    pub(crate) control: Control,
    pub(super) reason: &'static str,
    pub(crate) restrictions: &'static [Restriction],
    pub(super) level: Level,
    since: u32,
    before: Option<u32>,
    linux_only: bool,
}

/// Paths are dotted, and start at the Pod's spec or at a container. Null counts as unset.
pub(crate) enum Restriction {
    /// Fields that may be unset.
    Field(PodParts, &'static [(&'static str, Allowed)]),
    /// A field that each container must set, or inherit from the Pod.
    Inherited(&'static str, Allowed),
    /// A field of `securityContext` that each container must set.
    Explicit(&'static str, Allowed),
    /// What containers may add, and whether they must drop `ALL`.
    CapabilityLists {
        may_add: Allowed,
        drops_all: bool,
    },
    /// One field of each element of a list.
    Element {
        parts: PodParts,
        list: &'static str,
        key: &'static str,
        allowed: Allowed,
        may_be_unset: bool,
    },
    NoHostPath,
    /// The keys that a volume may have besides its name.
    VolumeSources(&'static [&'static str]),
    /// The annotations whose keys start with this.
    Annotations(&'static str, Allowed),
    /// The Pod's annotation, and the prefix that a container's name completes.
    PartAnnotations {
        pod: &'static str,
        container: &'static str,
        allowed: Allowed,
    },
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum PodParts {
    Spec,
    Containers,
    Both,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Allowed {
    Flag(bool),
    Zero,
    NonZero,
    Texts(&'static [&'static str]),
    /// Each with the minor version that allowed it.
    TextsSince(&'static [(&'static str, u32)]),
    /// These, or a name after [`LOCAL_PROFILE`].
    Profiles(&'static [&'static str]),
}

pub(crate) const LOCAL_PROFILE: &str = "localhost/";
pub(crate) const ADDED: &str = "securityContext.capabilities.add";
pub(crate) const DROPPED: &str = "securityContext.capabilities.drop";
/// The value that Kyverno reports for an [`Explicit`] field that a `securityContext` lacks.
pub(crate) const UNSET: &str = "nil";

/// The checks of a rule's level and version.
pub(crate) fn checks(rule: &PodSecurity) -> impl Iterator<Item = &'static PodCheck> {
    CHECKS.iter().filter(|check| {
        let has_reached = |minor| rule.version >= Version::Minor(minor);
        check.level <= rule.level
            && has_reached(check.since)
            && !check.before.is_some_and(has_reached)
    })
}

pub(crate) fn allowed_by(
    version: Version,
    texts: &[(&'static str, u32)],
) -> impl Iterator<Item = &'static str> {
    let is_allowed = move |since| version >= Version::Minor(since);
    (texts.iter()).filter_map(move |&(text, since)| is_allowed(since).then_some(text))
}

impl PodCheck {
    /// Whether a Pod whose `os.name` is `windows` need not pass.
    pub(crate) fn spares_windows(&self, version: Version) -> bool {
        self.linux_only && version >= Version::Minor(25)
    }

    const fn baseline(
        control: Control,
        reason: &'static str,
        restrictions: &'static [Restriction],
    ) -> Self {
        Self {
            control,
            reason,
            restrictions,
            level: Level::Baseline,
            since: 0,
            before: None,
            linux_only: false,
        }
    }

    const fn restricted(
        control: Control,
        reason: &'static str,
        restrictions: &'static [Restriction],
    ) -> Self {
        Self {
            level: Level::Restricted,
            ..Self::baseline(control, reason, restrictions)
        }
    }

    const fn since(self, since: u32) -> Self {
        Self { since, ..self }
    }

    const fn before(self, minor: u32) -> Self {
        Self {
            before: Some(minor),
            ..self
        }
    }

    const fn linux_only(self) -> Self {
        Self {
            linux_only: true,
            ..self
        }
    }
}

/// In the order that messages list them.
#[rustfmt::skip]
const CHECKS: &[PodCheck] = &[
    PodCheck::restricted(PrivilegeEscalation, "allowPrivilegeEscalation != false", &[
        Explicit("securityContext.allowPrivilegeEscalation", OFF),
    ]).since(8).linux_only(),
    PodCheck::baseline(AppArmor, "forbidden AppArmor profile", &[
        Field(Both, &[("securityContext.appArmorProfile.type", CONFINED)]),
        Annotations(
            "container.apparmor.security.beta.kubernetes.io/",
            Allowed::Profiles(&["", "runtime/default"]),
        ),
    ]),
    PodCheck::baseline(Capabilities, "non-default capabilities", &[
        CapabilityLists { may_add: Allowed::Texts(DEFAULT_CAPABILITIES), drops_all: false },
    ]),
    PodCheck::restricted(Capabilities, "unrestricted capabilities", &[
        CapabilityLists { may_add: Allowed::Texts(&["NET_BIND_SERVICE"]), drops_all: true },
    ]).since(22).linux_only(),
    PodCheck::baseline(HostNamespaces, "host namespaces", &[
        Field(Spec, &[("hostNetwork", OFF), ("hostPID", OFF), ("hostIPC", OFF)]),
    ]),
    PodCheck::baseline(HostPathVolumes, "hostPath volumes", &[NoHostPath]),
    PodCheck::baseline(HostPorts, "hostPort", &[Element {
        parts: Containers,
        list: "ports",
        key: "hostPort",
        allowed: Allowed::Zero,
        may_be_unset: true,
    }]),
    PodCheck::baseline(HostProbes, "probe or lifecycle host", PROBE_HOSTS).since(34),
    PodCheck::baseline(PrivilegedContainers, "privileged", &[
        Field(Containers, &[("securityContext.privileged", OFF)]),
    ]),
    PodCheck::baseline(ProcMount, "procMount", &[
        Field(Containers, &[("securityContext.procMount", Allowed::Texts(&["Default"]))]),
    ]),
    PodCheck::restricted(VolumeTypes, "restricted volume types", &[VolumeSources(SAFE_VOLUMES)]),
    PodCheck::restricted(RunAsNonRoot, "runAsNonRoot != true", &[
        Inherited("securityContext.runAsNonRoot", Allowed::Flag(true)),
    ]),
    PodCheck::restricted(RunAsNonRootUser, "runAsUser=0", &[
        Field(Both, &[("securityContext.runAsUser", Allowed::NonZero)]),
    ]).since(23),
    PodCheck::baseline(SeLinux, "seLinuxOptions", &[Field(Both, &[
        ("securityContext.seLinuxOptions.type", Allowed::TextsSince(SE_LINUX_TYPES)),
        ("securityContext.seLinuxOptions.user", EMPTY),
        ("securityContext.seLinuxOptions.role", EMPTY),
    ])]),
    PodCheck::baseline(Seccomp, "seccompProfile", &[PartAnnotations {
        pod: "seccomp.security.alpha.kubernetes.io/pod",
        container: "container.seccomp.security.alpha.kubernetes.io/",
        allowed: Allowed::Profiles(&["runtime/default", "docker/default"]),
    }]).before(19),
    PodCheck::baseline(Seccomp, "seccompProfile", &[
        Field(Both, &[(SECCOMP_TYPE, CONFINED)]),
    ]).since(19),
    PodCheck::restricted(Seccomp, "seccompProfile", &[
        Inherited(SECCOMP_TYPE, CONFINED),
    ]).since(19).linux_only(),
    PodCheck::baseline(Sysctls, "forbidden sysctls", &[Element {
        parts: Spec,
        list: "securityContext.sysctls",
        key: "name",
        allowed: Allowed::TextsSince(SAFE_SYSCTLS),
        may_be_unset: false,
    }]),
    PodCheck::baseline(HostProcess, "hostProcess", &[
        Field(Both, &[("securityContext.windowsOptions.hostProcess", OFF)]),
    ]),
];

const OFF: Allowed = Allowed::Flag(false);
const EMPTY: Allowed = Allowed::Texts(&[""]);
const CONFINED: Allowed = Allowed::Texts(&["RuntimeDefault", "Localhost"]);
const SECCOMP_TYPE: &str = "securityContext.seccompProfile.type";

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

const PROBE_HOSTS: &[Restriction] = &[
    Field(Containers, &[("livenessProbe.httpGet.host", EMPTY)]),
    Field(Containers, &[("livenessProbe.tcpSocket.host", EMPTY)]),
    Field(Containers, &[("readinessProbe.httpGet.host", EMPTY)]),
    Field(Containers, &[("readinessProbe.tcpSocket.host", EMPTY)]),
    Field(Containers, &[("startupProbe.httpGet.host", EMPTY)]),
    Field(Containers, &[("startupProbe.tcpSocket.host", EMPTY)]),
    Field(Containers, &[("lifecycle.postStart.httpGet.host", EMPTY)]),
    Field(Containers, &[("lifecycle.postStart.tcpSocket.host", EMPTY)]),
    Field(Containers, &[("lifecycle.preStop.httpGet.host", EMPTY)]),
    Field(Containers, &[("lifecycle.preStop.tcpSocket.host", EMPTY)]),
];
