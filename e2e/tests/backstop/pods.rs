//! `podSecurity`, `images` and `elementIndex`: the engine and the API server judge the same Pods.

use serde_json::{Value, json};

use super::differential::install_as_warnings;
use super::generate::Generator;
use super::paths::await_webhook;
use super::print;
use crate::support::*;

const POLICIES: usize = 4;
/// Custom kinds of the built-in names keep nulls and values of the wrong type.
const CUSTOM: &str = "pods.example/v1";
const KINDS: [(&str, &str, &str); 3] = [
    ("v1", "Pod", ""),
    ("apps/v1", "Deployment", "spec.template."),
    ("batch/v1", "CronJob", "spec.jobTemplate.spec.template."),
];
const RESTRICTED: &str = "{name: a, image: nginx, securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}}";

/// A control, a field of it, and values. `$` is a container, and `0` a list's last element.
#[rustfmt::skip]
const FIELDS: [(&str, &str, &str); 31] = [
    ("AppArmor", "$.securityContext.appArmorProfile.type", "[Unconfined, RuntimeDefault]"),
    ("AppArmor", "spec.securityContext.appArmorProfile.type", "[Unconfined, RuntimeDefault]"),
    ("AppArmor", "metadata.annotations[container.apparmor.security.beta.kubernetes.io/a]", "[unconfined, localhost/a, runtime/default]"),
    ("Capabilities", "$.securityContext.capabilities.add", "[[CHOWN], [NET_BIND_SERVICE], [SYS_ADMIN, CHOWN], [SYS_ADMIN, BPF]]"),
    ("Capabilities", "$.securityContext.capabilities.drop", "[[], [CHOWN], [CHOWN, KILL], [KILL, ALL]]"),
    ("Host Namespaces", "spec.hostPID", "[true, false]"),
    ("Host Namespaces", "spec.hostIPC", "[true]"),
    ("HostPath Volumes", "spec.volumes.0.hostPath", "[{path: /a}, {path: /b}]"),
    ("Host Ports", "$.ports.0.hostPort", "[0, 80, 443]"),
    ("Host Probes / Lifecycle Hooks", "$.lifecycle.preStop.httpGet.host", "['', a.example]"),
    ("Host Probes / Lifecycle Hooks", "$.startupProbe.tcpSocket.host", "['', a.example]"),
    ("HostProcess", "$.securityContext.windowsOptions.hostProcess", "[true, false]"),
    ("HostProcess", "spec.securityContext.windowsOptions.hostProcess", "[true, false]"),
    ("Privilege Escalation", "$.securityContext.allowPrivilegeEscalation", "[true, null]"),
    ("Privilege Escalation", "$.securityContext", "[null, {}]"),
    ("Privileged Containers", "$.securityContext.privileged", "[true, false]"),
    ("/proc Mount Type", "$.securityContext.procMount", "[Unmasked, Default]"),
    ("Running as Non-root", "$.securityContext.runAsNonRoot", "[true, false]"),
    ("Running as Non-root", "spec.securityContext.runAsNonRoot", "[null, false]"),
    ("Running as Non-root user", "$.securityContext.runAsUser", "[0, 7]"),
    ("Running as Non-root user", "spec.securityContext.runAsUser", "[0, 7]"),
    ("SELinux", "$.securityContext.seLinuxOptions.type", "[spc_t, container_t, container_engine_t]"),
    ("SELinux", "spec.securityContext.seLinuxOptions.role", "['', admin]"),
    ("Seccomp", "$.securityContext.seccompProfile.type", "[Unconfined, RuntimeDefault]"),
    ("Seccomp", "spec.securityContext.seccompProfile.type", "[Unconfined, null]"),
    ("Seccomp", "metadata.annotations[seccomp.security.alpha.kubernetes.io/pod]", "[unconfined, docker/default]"),
    ("Seccomp", "metadata.annotations[container.seccomp.security.alpha.kubernetes.io/b]", "[unconfined, localhost/a]"),
    ("Sysctls", "spec.securityContext.sysctls.0.name", "[kernel.msgmax, net.ipv4.tcp_rmem, net.ipv4.tcp_syncookies]"),
    ("Volume Types", "spec.volumes.0.nfs", "[{server: a, path: /a}]"),
    ("Volume Types", "spec.volumes.0.emptyDir", "[{}]"),
    ("Seccomp", "spec.os.name", "[windows, linux]"),
];
#[rustfmt::skip]
const IMAGES: [&str; 12] = [
    "nginx", "nginx", "nginx:v1", "team/app:v1", "r.example/app", "r.example/team/nginx:v1", "localhost/app",
    "r.example:5000/app:v1", "app@#", "r.example/app:v1@#", " ", "Nginx",
];
#[rustfmt::skip]
const PARTS: [(&str, &str); 9] = [
    ("registry", "docker.io"), ("registry", "r.example"), ("path", "team/*"), ("name", "nginx"), ("tag", "latest"),
    ("digest", "sha256:*"), ("reference", "*/app@sha*"), ("referenceWithTag", "docker.io/*:v1"),
    ("jsonPointer", "/spec/*ontainers/1/image"),
];
/// `#` is a part of an image.
#[rustfmt::skip]
const READS: [&str; 12] = [
    "images.containers.*.#", "images.initContainers.*.#", "images.initContainers.*.# || `[]`",
    "images.[containers, initContainers, ephemeralContainers][].*.#[]", "images.*.*.#[]",
    "images.containers.*.# | [0]", "images.containers.*.# | [-1]", "images.containers.b.#",
    "images.initContainers.c.# || 'a'", "values(images.initContainers)[].#",
    "values(images.containers)[?name == 'app'].#", "[length(images.containers), keys(images.containers)][]",
];
#[rustfmt::skip]
const LOOPS: [(&str, &str); 5] = [
    ("images.containers.*", "element.#"), ("values(images.initContainers)", "element.# || ''"),
    ("request.object.spec.containers", "images.containers.\"{{element.name}}\".#"),
    ("request.object.spec.containers", "elementIndex == `1` && element.image"),
    ("request.object.spec.containers", "elementIndex0"),
];

type Field = (&'static str, &'static str, &'static str);

#[test]
fn pod_security_gets_the_engines_verdict() {
    // Each group of policies and Pods is about a few fields, so that its exclusions often apply.
    let groups = Vec::from_iter(FIELDS.chunks(4));
    compare(
        groups.len(),
        24,
        |generator, group, name| {
            let mut standard = json!({
                "level": generator.pick(&["restricted", "restricted", "restricted", "baseline", "baseline"]),
                "version": generator.pick(&["latest", "latest", "latest", "v1.7", "v1.18", "v1.24", "v1.30"]),
            });
            let mut exclusions = || {
                Value::from_iter(
                    (0..generator.0.usize(..3)).map(|_| exclusion(generator, groups[group])),
                )
            };
            standard["exclude"] = exclusions();
            let lifted = exclusions();
            let exception = json!({
                "apiVersion": "kyverno.io/v2", "kind": "PolicyException", "metadata": {"name": name, "namespace": "default"},
                "spec": {
                    "exceptions": [{"policyName": name, "ruleNames": ["*"]}],
                    "match": {"any": [{"resources": {"names": ["*1", "*2", "*3", "*4"]}}]},
                    "podSecurity": lifted,
                },
            });
            (
                json!({"podSecurity": standard}),
                generator.one_in(2).then_some(exception),
            )
        },
        |generator, group, pod, is_custom| {
            for _ in 0..generator.0.usize(1..3) {
                let (_, path, values) = if generator.one_in(6) {
                    generator.pick(&FIELDS)
                } else {
                    generator.pick(groups[group])
                };
                let mut value = generator.pick(yaml(values).as_array().unwrap());
                let mut path = path.replace(
                    '$',
                    generator.pick(&["spec.containers.0", "spec.initContainers.0"]),
                );
                if is_custom && !path.starts_with("metadata") && generator.one_in(5) {
                    value =
                        generator.pick(&[Value::Null, json!("a"), json!(1), json!([1]), json!({})]);
                    if generator.one_in(2) && path.matches('.').count() > 2 {
                        path.truncate(path.rfind('.').unwrap());
                    }
                }
                set(pod, &path, value);
            }
        },
    );
}

#[test]
fn images_and_indexes_get_the_engines_verdict() {
    compare(
        8,
        10,
        |generator, _, _| {
            let (part, value) = generator.pick(&PARTS);
            let operator = generator.pick(&["AnyIn", "AnyNotIn", "AllIn"]);
            let deny = |key: &str| {
                let key = format!("{{{{ {} }}}}", key.replace('#', part));
                json!({"conditions": {"all": [{"key": key, "operator": operator, "value": [value, "2", "nginx"]}]}})
            };
            let (list, key) = generator.pick(&LOOPS);
            match generator.one_in(3) {
                true => (
                    json!({"foreach": [{"list": list, "deny": deny(key)}]}),
                    None,
                ),
                false => (json!({"deny": deny(generator.pick(&READS))}), None),
            }
        },
        |_, _, _, _| {},
    );
}

#[test]
fn a_large_good_pod_does_not_call_the_webhook() {
    let plane = Plane::start(&[]);
    let lab = Lab::on(&plane);
    let policy = lab.policy(r#"
- {name: restricted, match: {resources: {kinds: [Pod]}}, validate: {podSecurity: {level: restricted}}}
- name: registry
  match: {resources: {kinds: [Pod]}}
  validate:
    foreach:
    - list: request.object.spec.containers
      deny: {conditions: [{key: '{{ images.containers."{{element.name}}".registry }}', operator: NotEquals, value: docker.io}]}
- name: last
  match: {resources: {kinds: [Pod]}}
  validate:
    foreach:
    - list: request.object.spec.containers
      deny: {conditions: [{key: '{{ element.tty == `true` && elementIndex }}', operator: Equals, value: 79}]}
- name: names
  match: {resources: {kinds: [Pod]}}
  validate: {deny: {conditions: [{key: '{{ images.*.*.name[] }}', operator: AnyNotIn, value: [nginx]}]}}"#);
    let only_pods = json!({"pod-policies.kyverno.io/autogen-controllers": "none"});
    let policy = with(policy, json!({"metadata": {"annotations": only_pods}}));
    let proxy = lab.serve().policy(&policy).start();
    await_webhook(&lab, &proxy);
    let mut pod = with(
        good_pod(),
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "large"}}),
    );
    pod["spec"]["containers"] = Value::from_iter(
        (0..80).map(|it| container(&format!("c{it}"), "team/nginx:1.27.0-alpine")),
    );
    assert!(!super::denies(&lab.direct, &pod));
    assert_eq!(
        proxy.count(
            "kubegate_requests_total{path=\"webhook\",operation=\"CREATE\",outcome=\"allowed\""
        ),
        0
    );
    set(&mut pod, "spec.containers.0.tty", json!(true));
    lab.direct.create(&pod).denied_by("last");
    set(&mut pod, "spec.containers.0.tty", json!(false));
    set(
        &mut pod,
        "spec.containers.0.securityContext.runAsUser",
        json!(0),
    );
    lab.direct.create(&pod).denied_by("restricted");
}

fn container(name: &str, image: &str) -> Value {
    let image = image.replace('#', &format!("sha256:{}", "0f".repeat(32)));
    with(yaml(RESTRICTED), json!({"name": name, "image": image}))
}

fn good_pod() -> Value {
    yaml(
        "{metadata: {labels: {app: a}}, spec: {securityContext: {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}}}",
    )
}

fn set(at: &mut Value, path: &str, value: Value) {
    if let Some(key) = path.strip_prefix("metadata.annotations[") {
        at["metadata"]["annotations"][key.trim_end_matches(']')] = value;
        return;
    }
    let (key, rest) = path.split_once('.').unwrap_or((path, ""));
    let next = if key == "0" {
        if at.as_array().is_none_or(Vec::is_empty) {
            *at = json!([{"name": "v"}]);
        }
        at.as_array_mut().unwrap().last_mut().unwrap()
    } else {
        if !at.is_object() {
            *at = json!({});
        }
        &mut at[key]
    };
    match rest {
        "" => *next = value,
        _ => set(next, rest, value),
    }
}

fn exclusion(generator: &mut Generator, fields: &[Field]) -> Value {
    let (control, path, values) = generator.pick(fields);
    let mut exclusion = json!({"controlName": control});
    if path.starts_with('$') || control == "Seccomp" && generator.one_in(3) {
        exclusion["images"] =
            generator.pick(&[json!(["*"]), json!(["*"]), json!(["nginx*", "*/app"])]);
    }
    if !generator.one_in(3) {
        let list = generator.pick(&["spec.containers[*]", "spec.initContainers[*]", "*"]);
        exclusion["restrictedField"] =
            (path.replace('$', list).replace(".0", "[*]") + generator.pick(&["", "*"])).into();
        let last = generator.pick(&["x", "x", "S*", "*0", "*/b"]);
        let text = values.replace("path: ", "").replace("null", "nil");
        let words = text
            .split(['[', ']', '{', '}', ',', ' '])
            .filter(|it| !it.is_empty() && !generator.one_in(3));
        exclusion["values"] = words.chain([last]).collect();
    }
    exclusion
}

/// `rule` gives a `validate` block, and perhaps an exception. `change` alters a Pod that is restricted.
fn compare(
    groups: usize,
    objects: usize,
    rule: impl Fn(&mut Generator, usize, &str) -> (Value, Option<Value>),
    change: impl Fn(&mut Generator, usize, &mut Value, bool),
) {
    let mut generator = Generator::seeded();
    let plane = Plane::start(&[]);
    let lab = Lab::on(&plane).proxy_only();
    for (_, kind, _) in KINDS {
        let plural = kind.to_lowercase() + "s";
        let schema = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
        let crd = json!({
            "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
            "metadata": {"name": format!("{plural}.pods.example")},
            "spec": {
                "group": "pods.example", "scope": "Namespaced", "names": {"kind": kind, "plural": plural},
                "versions": [{"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": schema}}],
            },
        });
        lab.direct.create(&crd).ok();
    }
    let mut documents = Vec::new();
    for group in 0..groups {
        lab.direct.create(&namespace(&format!("g{group}"))).ok();
        let accounts = format!("/api/v1/namespaces/g{group}/serviceaccounts");
        lab.direct
            .post(&accounts, &json!({"metadata": {"name": "default"}}))
            .ok();
        for name in (0..POLICIES).map(|index| format!("p{group}-{index}")) {
            let (validate, exception) = rule(&mut generator, group, &name);
            // The first is copied to the controllers, and the others read several kinds in one rule.
            let kinds = generator.pick(&[
                json!(["Pod"]),
                json!(["Pod", "Deployment", "CronJob"]),
                json!(["*o*"]),
            ]);
            let matches = json!({"any": [{"resources": {"kinds": kinds, "namespaces": [format!("g{group}")]}}]});
            documents.push(json!({
                "apiVersion": "kyverno.io/v1", "kind": "ClusterPolicy", "metadata": {"name": name},
                "spec": {"validationFailureAction": "Enforce", "background": false, "rules": [{"name": "r", "match": matches, "validate": validate}]},
            }));
            documents.extend(exception);
        }
    }
    let all = json!({"apiVersion": "v1", "kind": "List", "items": documents});
    let file = lab.files.write("generated.json", all.to_string());
    let (natives, notes) = print(&[&file]);
    assert!(
        !notes.contains("is left out") && !notes.contains("not enforced"),
        "{notes}"
    );
    install_as_warnings(&lab, natives);
    let proxy = (lab
        .serve()
        .set("--policies", &file)
        .set("--exception-namespace", "*"))
    .start();
    let (proxied, direct) = (proxy.client(&plane.admin), lab.server.client(&plane.admin));

    let (mut verdicts, mut denied, mut undecided, mut built_in) = (0, 0, 0, 0);
    for (group, index) in
        (0..groups).flat_map(|group| (0..objects).map(move |index| (group, index)))
    {
        let ((version, kind, template), is_custom) = (generator.pick(&KINDS), !generator.one_in(3));
        let mut old = Value::Null;
        // A Pod's spec cannot change.
        for method in ["POST", "PUT"]
            .into_iter()
            .take(if is_custom || kind != "Pod" { 2 } else { 1 })
        {
            let mut pod = good_pod();
            for (list, names) in [
                ("containers", ["b", "a", "d"].as_slice()),
                ("initContainers", &["c", "e"]),
            ] {
                let count = generator.0.usize(1..=names.len());
                pod["spec"][list] = names[..count]
                    .iter()
                    .map(|name| {
                        container(
                            name,
                            generator.pick(&IMAGES[..if index % 4 == 0 { 12 } else { 10 }]),
                        )
                    })
                    .collect();
            }
            change(&mut generator, group, &mut pod, is_custom);
            if generator.one_in(4) {
                pod["spec"]
                    .as_object_mut()
                    .unwrap()
                    .remove("initContainers");
            }
            if kind == "CronJob" {
                pod["spec"]["restartPolicy"] = "Never".into();
            }
            let mut object = match kind {
                "Deployment" => json!({"spec": {"selector": {"matchLabels": {"app": "a"}}}}),
                "CronJob" => json!({"spec": {"schedule": "@daily"}}),
                _ => json!({}),
            };
            (["metadata", "spec"].iter())
                .for_each(|key| set(&mut object, &format!("{template}{key}"), pod[key].clone()));
            object["apiVersion"] = if is_custom { CUSTOM } else { version }.into();
            object["kind"] = kind.into();
            object["metadata"]["name"] = format!("o{index}").into();
            object["metadata"]["namespace"] = format!("g{group}").into();
            object["metadata"]["resourceVersion"] = old["metadata"]["resourceVersion"].clone();
            let target = if old.is_null() {
                collection(&object)
            } else {
                path(&object)
            };
            let target = target.replace("{ns}", &format!("g{group}"));
            let judged = proxied.send(
                method,
                &format!("{target}?dryRun=All"),
                JSON,
                object.to_string(),
            );
            let stored = direct.send(method, &target, JSON, object.to_string());
            if stored.code == 422 && !is_custom {
                break;
            }
            assert!(judged.succeeded() || judged.code == 403, "{judged}");
            let (message, warnings) = (
                judged.body["message"].as_str().unwrap_or_default(),
                stored.warnings(),
            );
            for name in (0..POLICIES).map(|index| format!("p{group}-{index}")) {
                let by_engine = (message.split(|c: char| !c.is_alphanumeric() && c != '-'))
                    .any(|word| word == name);
                let said = warnings
                    .split("Validation failed for")
                    .filter(|it| it.contains(&format!("policy.{name}'")));
                let (unknown, decided): (Vec<_>, Vec<_>) =
                    said.partition(|it| it.contains("cannot judge this object"));
                let own = Value::from_iter(
                    documents
                        .iter()
                        .filter(|it| it["metadata"]["name"] == name)
                        .cloned(),
                );
                let case = format!("{method} {object}\nold: {old}\n{own}\n{message}\n{decided:?}");
                assert!(
                    decided
                        .iter()
                        .all(|it| it.contains(&format!("policy {name} rule"))),
                    "an error, with {case}"
                );
                assert!(
                    by_engine != decided.is_empty() || by_engine && !unknown.is_empty(),
                    "they differ on {case}"
                );
                verdicts += 1;
                built_in += usize::from(!is_custom);
                denied += usize::from(by_engine);
                undecided += usize::from(!by_engine && !unknown.is_empty());
            }
            old = stored.ok();
        }
    }
    println!(
        "{verdicts} verdicts, {built_in} on built-in kinds; {denied} denials; {undecided} good writes are undecided"
    );
    assert!(
        denied * 10 > verdicts && denied * 2 < verdicts && built_in * 10 > verdicts,
        "the cases are one-sided"
    );
    assert!(undecided * 50 < verdicts);
}
