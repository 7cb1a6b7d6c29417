use serde_json::{Value, json};

use super::{check, message};
use crate::policy::pod_security::tests::parse;

/// A Pod that meets the restricted level, with merge patches on its spec and its container.
fn pod(spec: &Value, container: &Value) -> Value {
    let mut app = json!({"name": "app", "image": "registry.example/app:1", "securityContext": {
        "allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}}});
    json_patch::merge(&mut app, container);
    let mut whole = json!({"containers": [app], "securityContext": {
        "runAsNonRoot": true, "seccompProfile": {"type": "RuntimeDefault"}}});
    json_patch::merge(&mut whole, spec);
    json!({"spec": whole})
}

fn in_spec(spec: Value) -> Value {
    pod(&spec, &json!({}))
}

fn in_context(context: Value) -> Value {
    pod(&json!({}), &json!({"securityContext": context}))
}

fn annotated(key: &str, value: &str) -> Value {
    let mut pod = in_spec(json!({}));
    pod["metadata"] = json!({"annotations": {key: value}});
    pod
}

fn reasons(rule: Value, pod: &Value) -> Vec<&'static str> {
    let violations = check(&parse(&rule).unwrap(), &[], "Pod", pod).unwrap();
    violations
        .iter()
        .map(|violation| violation.reason)
        .collect()
}

#[test]
fn each_control_fails_at_its_level_and_passes_below_it() {
    let cases = [
        (
            "baseline",
            "hostProcess",
            in_context(json!({"windowsOptions": {"hostProcess": true}})),
        ),
        (
            "baseline",
            "host namespaces",
            in_spec(json!({"hostIPC": true})),
        ),
        (
            "baseline",
            "privileged",
            in_context(json!({"privileged": true})),
        ),
        (
            "baseline",
            "privileged",
            in_context(json!({"privileged": "true"})),
        ),
        (
            "baseline",
            "privileged",
            in_spec(json!({"ephemeralContainers": [{"securityContext": {"privileged": true}}]})),
        ),
        (
            "baseline",
            "non-default capabilities",
            in_context(json!({"capabilities": {"add": ["NET_RAW"]}})),
        ),
        (
            "baseline",
            "hostPath volumes",
            in_spec(json!({"volumes": [{"hostPath": {"path": "/"}}]})),
        ),
        (
            "baseline",
            "hostPort",
            pod(&json!({}), &json!({"ports": [{"hostPort": 80}]})),
        ),
        (
            "baseline",
            "probe or lifecycle host",
            pod(
                &json!({}),
                &json!({"startupProbe": {"tcpSocket": {"host": "db"}}}),
            ),
        ),
        (
            "baseline",
            "forbidden AppArmor profile",
            in_context(json!({"appArmorProfile": {"type": "Unconfined"}})),
        ),
        (
            "baseline",
            "forbidden AppArmor profile",
            annotated(
                "container.apparmor.security.beta.kubernetes.io/app",
                "unconfined",
            ),
        ),
        (
            "baseline",
            "seLinuxOptions",
            in_context(json!({"seLinuxOptions": {"role": "admin_r"}})),
        ),
        (
            "baseline",
            "procMount",
            in_context(json!({"procMount": "Unmasked"})),
        ),
        (
            "baseline",
            "seccompProfile",
            in_context(json!({"seccompProfile": {"type": "Unconfined"}})),
        ),
        (
            "baseline",
            "forbidden sysctls",
            in_spec(json!({"securityContext": {"sysctls": [{"name": "kernel.sem"}]}})),
        ),
        (
            "restricted",
            "restricted volume types",
            in_spec(json!({"volumes": [{"name": "v", "nfs": {}}]})),
        ),
        (
            "restricted",
            "allowPrivilegeEscalation != false",
            in_context(json!({"allowPrivilegeEscalation": null})),
        ),
        (
            "restricted",
            "runAsNonRoot != true",
            in_context(json!({"runAsNonRoot": false})),
        ),
        (
            "restricted",
            "runAsNonRoot != true",
            in_spec(json!({"securityContext": {"runAsNonRoot": null}})),
        ),
        (
            "restricted",
            "runAsUser=0",
            in_context(json!({"runAsUser": 0})),
        ),
        (
            "restricted",
            "seccompProfile",
            in_spec(json!({"securityContext": {"seccompProfile": null}})),
        ),
        (
            "restricted",
            "unrestricted capabilities",
            in_context(json!({"capabilities": {"add": ["CHOWN"]}})),
        ),
        (
            "restricted",
            "unrestricted capabilities",
            in_context(json!({"capabilities": {"drop": ["KILL"]}})),
        ),
    ];
    assert!(reasons(json!({"level": "restricted"}), &in_spec(json!({}))).is_empty());
    for (level, reason, pod) in cases {
        let below = if level == "baseline" {
            "privileged"
        } else {
            "baseline"
        };
        assert_eq!(reasons(json!({"level": level}), &pod), [reason], "{pod}");
        assert!(reasons(json!({"level": below}), &pod).is_empty(), "{pod}");
    }
}

#[test]
fn verdicts_change_at_the_release_that_changed_the_standard() {
    let sysctl = |name| in_spec(json!({"securityContext": {"sysctls": [{"name": name}]}}));
    let windows = pod(
        &json!({"os": {"name": "windows"}}),
        &json!({"securityContext": null}),
    );
    let cases = [
        (
            8,
            false,
            in_context(json!({"allowPrivilegeEscalation": true})),
        ),
        (
            19,
            false,
            in_spec(json!({"securityContext": {"seccompProfile": null}})),
        ),
        (
            19,
            true,
            annotated(
                "container.seccomp.security.alpha.kubernetes.io/app",
                "unconfined",
            ),
        ),
        (22, false, in_context(json!({"capabilities": null}))),
        (23, false, in_context(json!({"runAsUser": 0}))),
        (25, true, windows),
        (27, true, sysctl("net.ipv4.ip_local_reserved_ports")),
        (29, true, sysctl("net.ipv4.tcp_keepalive_time")),
        (
            31,
            true,
            in_context(json!({"seLinuxOptions": {"type": "container_engine_t"}})),
        ),
        (32, true, sysctl("net.ipv4.tcp_rmem")),
        (
            34,
            false,
            pod(
                &json!({}),
                &json!({"lifecycle": {"preStop": {"httpGet": {"host": "db"}}}}),
            ),
        ),
    ];
    for (minor, passes_since, pod) in cases {
        let passes = |version: String| {
            reasons(json!({"level": "restricted", "version": version}), &pod).is_empty()
        };
        assert_eq!(passes(format!("v1.{}", minor - 1)), !passes_since, "{pod}");
        assert_eq!(passes(format!("v1.{minor}")), passes_since, "{pod}");
        assert_eq!(passes("latest".to_owned()), passes_since, "{pod}");
    }
}

#[test]
fn an_exclusion_waives_only_what_it_names() {
    let raw = in_context(json!({"capabilities": {"add": ["NET_RAW", "NET_ADMIN"]}}));
    let unconfined = json!({"securityContext": {"seccompProfile": {"type": "Unconfined"}}});
    let (pod_level, container_level) = (pod(&unconfined, &json!({})), pod(&json!({}), &unconfined));
    let armor = annotated(
        "container.apparmor.security.beta.kubernetes.io/app",
        "unconfined",
    );
    let added = |list: &str, values: Value| {
        json!({"controlName": "Capabilities", "images": ["*"], "values": values,
            "restrictedField": format!("spec.{list}[*].securityContext.capabilities.add")})
    };
    let cases = [
        (
            true,
            &raw,
            json!({"controlName": "Capabilities", "images": ["registry.example/*"]}),
        ),
        (
            false,
            &raw,
            json!({"controlName": "Capabilities", "images": ["other/*"]}),
        ),
        (
            false,
            &raw,
            json!({"controlName": "Host Ports", "images": ["*"]}),
        ),
        (true, &raw, added("containers", json!(["NET_*"]))),
        (false, &raw, added("containers", json!(["NET_RAW"]))),
        (false, &raw, added("initContainers", json!(["*"]))),
        (true, &pod_level, json!({"controlName": "Seccomp"})),
        (
            false,
            &pod_level,
            json!({"controlName": "Seccomp", "images": ["*"]}),
        ),
        (false, &container_level, json!({"controlName": "Seccomp"})),
        (
            true,
            &container_level,
            json!({"controlName": "Seccomp", "images": ["*"]}),
        ),
        (
            true,
            &armor,
            json!({"controlName": "AppArmor", "values": ["unconfined"],
            "restrictedField": "metadata.annotations[\"container.apparmor.security.beta.kubernetes.io/*\"]"}),
        ),
    ];
    for (waived, pod, exclusion) in cases {
        let found = reasons(json!({"level": "restricted", "exclude": [exclusion]}), pod);
        assert_eq!(found.is_empty(), waived, "{exclusion}: {found:?}");
    }
}

#[test]
fn waiving_one_container_does_not_hide_another_that_sets_nothing() {
    let pod = json!({"spec": {"containers": [
        {"image": "mesh", "securityContext": {"runAsNonRoot": false}}, {"image": "app"}]}});
    let exclude = json!([{"controlName": "Running as Non-root", "images": ["mesh"]}]);
    assert!(
        reasons(json!({"level": "restricted", "exclude": exclude}), &pod)
            .contains(&"runAsNonRoot != true")
    );
}

#[test]
fn an_exception_adds_to_the_rules_own_exclusions() {
    let rule =
        parse(&json!({"level": "baseline", "exclude": [{"controlName": "Host Namespaces"}]}))
            .unwrap();
    let extra = json!({"level": "baseline", "exclude": [{"controlName": "HostPath Volumes"}]});
    let extra = parse(&extra).unwrap().exclude;
    let pod = in_spec(json!({"hostPID": true, "volumes": [{"hostPath": {"path": "/"}}]}));
    assert_eq!(check(&rule, &[], "Pod", &pod).unwrap().len(), 1);
    assert!(check(&rule, &[&extra[0]], "Pod", &pod).unwrap().is_empty());
}

#[test]
fn the_message_gives_paths_in_the_controller() {
    let rule = parse(&json!({"level": "restricted", "version": "v1.30"})).unwrap();
    let template = in_context(json!({"capabilities": {"drop": null, "add": ["KILL", "CHOWN"]}}));
    let job = json!({"spec": {"template": template}});
    let cron_job = json!({"spec": {"jobTemplate": job}});
    for (kind, object, prefix) in [
        ("Job", &job, "spec.template"),
        ("CronJob", &cron_job, "spec.jobTemplate.spec.template"),
    ] {
        let field = format!("{prefix}.spec.containers[0].securityContext.capabilities");
        assert_eq!(
            message("strict", &rule, &check(&rule, &[], kind, object).unwrap()),
            format!(
                "Validation rule 'strict' failed. It violates PodSecurity \"restricted:v1.30\": \
                 (Forbidden reason: unrestricted capabilities, field error list: [{field}.drop: Required value, \
                 {field}.add is forbidden, forbidden values found: [CHOWN KILL]])"
            )
        );
    }
}

#[test]
fn an_object_with_no_pod_in_it_is_an_error() {
    let rule = parse(&json!({"level": "baseline"})).unwrap();
    let error = check(&rule, &[], "Service", &json!({"spec": {}})).unwrap_err();
    assert!(
        error.contains("this Service has no spec.template.spec"),
        "{error}"
    );
}
