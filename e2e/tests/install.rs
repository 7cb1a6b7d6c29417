//! The manifests and the chart. No Pod runs here, so the tests run the Deployment's command.

use std::collections::BTreeMap;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::*;

const MANIFESTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/manifests");
pub(crate) const REGISTRATIONS: [&str; 4] = [
    "validatingwebhookconfigurations",
    "mutatingwebhookconfigurations",
    "validatingadmissionpolicies",
    "validatingadmissionpolicybindings",
];
/// The first matches the deletes of an uninstall, and fails closed.
const RULES: &str = "
- name: keep-marked
  match: {any: [{resources: {kinds: [ClusterRole, ClusterRoleBinding], operations: [DELETE]}}]}
  validate: {deny: {conditions: {all: [{key: '{{ request.name }}', operator: Equals, value: marked}]}}}
- name: no-pink
  match: {any: [{resources: {kinds: [ConfigMap], namespaces: ['{ns}']}}]}
  validate: {message: pink is taken, pattern: {data: {color: '!pink'}}}
- name: seen
  match: {any: [{resources: {kinds: [Deployment], namespaces: ['{ns}']}}]}
  mutate: {patchStrategicMerge: {metadata: {labels: {seen: 'yes'}}}}
";

/// The objects that a command prints, by kind and name.
fn rendered(program: &str, arguments: &[&str], files: &Scratch) -> BTreeMap<String, Value> {
    let ended = Command::new(program)
        .args(arguments)
        .current_dir(files.path(""))
        .output()
        .unwrap();
    assert!(
        ended.status.success(),
        "{}",
        String::from_utf8_lossy(&ended.stderr)
    );
    let objects: Vec<Value> =
        serde_saphyr::from_multiple(str::from_utf8(&ended.stdout).unwrap()).unwrap();
    let name = |object: &Value| format!("{} {}", object["kind"], object["metadata"]["name"]);
    objects
        .into_iter()
        .filter(Value::is_object)
        .map(|object| (name(&object), object))
        .collect()
}

pub(crate) fn link_manifests(files: &Scratch) {
    std::os::unix::fs::symlink(MANIFESTS, files.path("manifests")).unwrap();
}

#[test]
fn the_chart_and_the_kustomization_render_the_same_objects() {
    let files = Scratch::new();
    link_manifests(&files);
    let options = [
        ("observe", "observe=true"),
        ("network-policy", "networkPolicy.enabled=true"),
        ("accept-unrunnable", "acceptUnrunnable=true"),
        ("client-certificates", "clientCertificates=true"),
        ("read-pull-secrets", "readPullSecrets=true"),
        ("given-certificate", "tls.secretName=kubegate-serving"),
        (
            "internal-load-balancer",
            "service.internalLoadBalancer=true",
        ),
    ];
    for chosen in [&options[..0], &options[..]] {
        let components = Vec::from_iter(
            chosen
                .iter()
                .map(|(name, _)| format!("../manifests/components/{name}")),
        );
        let overlay = json!({"resources": ["../manifests"], "components": components});
        files.write("overlay/kustomization.yaml", overlay.to_string());
        let mut plain = rendered("kubectl", &["kustomize", "overlay"], &files);
        // Helm does not own the namespace, and so need not guard it.
        plain.remove(r#""Namespace" "kubegate""#).unwrap();
        plain.retain(|name, _| !name.contains("keep-kubegate-"));
        let mut arguments = vec![
            "template",
            "kubegate",
            "manifests/chart",
            "--namespace=kubegate",
            "--include-crds",
        ];
        arguments.extend(chosen.iter().flat_map(|(_, value)| ["--set", value]));
        let chart = rendered("helm", &arguments, &files);
        assert_eq!(Vec::from_iter(chart.keys()), Vec::from_iter(plain.keys()));
        for (name, object) in &plain {
            assert_eq!(json_patch::diff(object, &chart[name]).0, [], "{name}");
        }
        let pod = &plain[r#""Deployment" "kubegate""#]["spec"]["template"]["spec"];
        assert_eq!(
            pod["containers"][0]["image"],
            concat!("kubegate:", env!("CARGO_PKG_VERSION"))
        );
    }
}

#[test]
fn the_chart_refuses_values_that_it_would_ignore() {
    let template = |values: &str| {
        Output::of(Command::new("helm").args([
            "template",
            &format!("{MANIFESTS}/chart"),
            "--set",
            values,
        ]))
    };
    template("clientCertificate=true").fails_with("clientCertificate");
    template("tls.secretName=mine,tls.names={a.example}")
        .fails_with("tls.names is for the generated");
    // No peers would mean every peer.
    template("networkPolicy.enabled=true,networkPolicy.webhookFrom=null").fails_with("webhookFrom");
}

/// The installed Deployment's command, to run on loopback under its service account.
pub(crate) fn deployment_command<'a>(lab: &'a Lab<'a>, home: &str) -> Serve<'a> {
    let (direct, core) = (&lab.direct, format!("/api/v1/namespaces/{home}"));
    let deployment = direct
        .get(&format!(
            "/apis/apps/v1/namespaces/{home}/deployments/kubegate"
        ))
        .ok();
    let template = &deployment["spec"]["template"];
    let restricted =
        json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}});
    direct.merge(&core, &restricted).ok();
    let pod = with(named("v1", "Pod", "p"), template.clone());
    direct.post(&format!("{core}/pods?dryRun=All"), &pod).ok();

    let account = template["spec"]["serviceAccountName"].as_str().unwrap();
    let account = lab.token_of(home, account);
    // Cluster addresses are loopback ones here, so the API server can call the Service.
    let service = direct
        .get(&format!("{core}/services/kubegate-webhook"))
        .ok();
    let address = service["spec"]["clusterIP"].as_str().unwrap();
    assert!(address.starts_with("127."));
    let mut serve = lab
        .serve()
        .unset(&["--tls-cert", "--tls-key", "--tls-ca"])
        .in_pod(&account);
    for argument in template["spec"]["containers"][0]["args"]
        .as_array()
        .unwrap()
        .iter()
        .skip(1)
    {
        let argument = argument.as_str().unwrap();
        serve = match argument.split_once('=') {
            Some(("--listen" | "--admin-listen", _)) => serve,
            Some(("--webhook-listen", port)) => {
                serve.set("--webhook-listen", &format!("{address}{port}"))
            }
            _ => serve.flag(argument),
        };
    }
    serve
}

pub(crate) fn registered(lab: &Lab<'_>, resource: &str) -> usize {
    let list = lab
        .direct
        .get(&format!("/apis/admissionregistration.k8s.io/v1/{resource}?labelSelector=app.kubernetes.io/managed-by=kubegate"));
    list.ok()["items"].as_array().unwrap().len()
}

/// Uses every path, and asserts that no right was missed on the way.
fn exercise(lab: &Lab<'_>, home: &str, proxy: &Proxy, user: &User, name: &str) {
    eventually("every path is registered", || {
        REGISTRATIONS
            .iter()
            .all(|resource| registered(lab, resource) > 0)
    });
    let client = proxy
        .trusting(&lab.published_authority(home, ""))
        .client(user);
    client.create(&config_map("c", "pink")).denied_by("no-pink");
    let blue = client.create(&config_map(name, "blue")).ok();
    client
        .merge(&path(&blue), &json!({"data": {"color": "pink"}}))
        .denied_by("no-pink");
    let made = client.create(&deployment(name)).ok();
    assert_eq!(made["metadata"]["labels"]["seen"], "yes");
    client
        .merge(&path(&made), &json!({"spec": {"replicas": 3}}))
        .ok();
    eventually("the webhook mutates", || {
        let dry = lab.direct.post(
            &format!("{}?dryRun=All", collection(&made)),
            &deployment("direct"),
        );
        dry.body["metadata"]["labels"]["seen"] == "yes"
    });
    let says = |path: &str, text: &str| lab.direct.get(path).body.to_string().contains(text);
    let report = format!(
        "/apis/wgpolicyk8s.io/v1alpha2/namespaces/{{ns}}/policyreports/{}",
        blue["metadata"]["uid"].as_str().unwrap()
    );
    eventually("it is reported", || says(&report, "no-pink"));
    eventually("there is an Event", || {
        says("/apis/events.k8s.io/v1/events", "no-pink")
    });
    eventually("the policy is Ready", || {
        says("/apis/kyverno.io/v1/clusterpolicies/{ns}", "Succeeded")
    });
    let rights = format!("system:serviceaccount:{home}:kubegate has the rights that it needs");
    assert_mentions(
        &lab.kubegate("doctor", home).ok(),
        &[&rights, "the serving certificate is valid"],
    );
    assert!(!proxy.log().contains("forbidden") && !proxy.log().contains("may not"));
}

fn assert_uninstalled(lab: &Lab<'_>, name: &str) {
    eventually("nothing is registered", || {
        REGISTRATIONS
            .iter()
            .all(|resource| registered(lab, resource) == 0)
    });
    eventually("nothing is enforced", || {
        lab.direct.create(&config_map(name, "pink")).succeeded()
    });
    lab.direct
        .get("/apis/kyverno.io/v1/clusterpolicies/{ns}")
        .ok();
}

#[test]
fn both_installs_run_under_their_own_rights_and_uninstall_cleanly() {
    let mut plane =
        Plane::start(&["--enable-admission-plugins=OwnerReferencesPermissionEnforcement"]);
    plane.start_controllers(&["clusterrole-aggregation", "garbagecollector"]);
    let lab = Lab::on(&plane);
    link_manifests(&lab.files);
    let kubectl = |arguments: &str| lab.server.kubectl(&plane.admin, arguments).ok();
    let helm = |arguments: &str| lab.server.helm(&plane.admin, arguments).ok();
    eventually("the role view is filled", || {
        lab.direct
            .get("/apis/rbac.authorization.k8s.io/v1/clusterroles/view")
            .to_string()
            .contains("configmaps")
    });

    helm(
        "install kubegate manifests/chart --namespace gate --create-namespace --set clientCertificates=true,tls.names={gate.example}",
    );
    lab.direct
        .create(&with(
            lab.policy(RULES),
            json!({"spec": {"background": true}}),
        ))
        .ok();
    let proxy = deployment_command(&lab, "gate").start();
    exercise(&lab, "gate", &proxy, &plane.carol, "by-helm");
    // With every replica down, the webhook denies whatever it is asked about.
    drop(proxy);
    helm("uninstall kubegate --namespace gate");
    assert_uninstalled(&lab, "after-helm");

    kubectl("apply -k manifests");
    let proxy = deployment_command(&lab, "kubegate").start();
    exercise(&lab, "kubegate", &proxy, &plane.tom, "by-kustomize");
    for forbidden in [
        "impersonate users",
        "get secrets",
        "get nodes --subresource proxy",
        "delete validatingwebhookconfigurations/other",
    ] {
        let question =
            format!("auth can-i {forbidden} --as system:serviceaccount:kubegate:kubegate");
        lab.server
            .kubectl(&plane.admin, &question)
            .fails_with("no\n");
    }
    kubectl("delete rolebinding kubegate --namespace kubegate");
    crate::auditor::define_openreports(&lab);
    let role = "/apis/rbac.authorization.k8s.io/v1/clusterroles/kubegate";
    let mut rules = lab.direct.get(role).ok()["rules"].take();
    (rules.as_array_mut().unwrap()).retain(|it| it["apiGroups"][0] != "openreports.io");
    lab.direct.merge(role, &json!({"rules": rules})).ok();
    eventually("doctor misses the rights on reports", || {
        let text = lab.kubegate("doctor", "kubegate").text();
        text.contains("clusterreports in API group \"openreports.io\"")
    });
    lab.kubegate("doctor", "kubegate")
        .fails_with("so it cannot elect a leader");
    // A replica that is still up must not bring anything back.
    kubectl("delete -k manifests/kubegate --ignore-not-found");
    proxy.logged(&["cannot follow policies"]);
    assert_uninstalled(&lab, "after-kustomize");
}

#[test]
fn a_rule_on_every_kind_spares_our_own_registration_and_reports() {
    let lab = Lab::new();
    let proxy = lab.enforce(
        "
- name: team
  match: {any: [{resources: {kinds: ['*'], operations: [CREATE]}}]}
  validate: {pattern: {metadata: {labels: {team: '?*'}}}}",
    );
    let registration = format!(
        "/apis/admissionregistration.k8s.io/v1/{}/kubegate-{}",
        REGISTRATIONS[0], proxy.home
    );
    lab.direct.delete(&registration).ok();
    eventually("it is restored", || lab.direct.exists(&registration));
    let good = labelled(config_map("c", "blue"), "team", "a");
    let stored = proxy.client(&lab.plane.tom).create(&good).ok();
    let report = format!(
        "/apis/wgpolicyk8s.io/v1alpha2/namespaces/{{ns}}/policyreports/{}",
        stored["metadata"]["uid"].as_str().unwrap()
    );
    eventually("it is reported", || lab.direct.exists(&report));
}
