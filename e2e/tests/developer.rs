//! A developer who has only the `edit` role in one namespace, and whose deploy is denied.

use serde_json::{Value, json};

use crate::support::*;

const RULES: &str = "
- name: pinned
  match: {any: [{resources: {kinds: [Pod], namespaces: ['{ns}']}}]}
  validate:
    message: name a version
    foreach: [{list: request.object.spec.containers, pattern: {image: '!*:latest'}}]
";
/// Its selector keeps it from being copied to controllers.
const FOR_PODS_ALONE: &str = "
- name: no-workdir
  match: {any: [{resources: {kinds: [Pod], selector: {matchLabels: {app: '?*'}}}}]}
  validate: {message: leave it to the image, pattern: {spec: {containers: [{X(workingDir): 'null'}]}}}
";
const ROLES: &str = "/apis/rbac.authorization.k8s.io/v1/clusterroles";

fn with_containers(name: &str, tag: &str) -> Value {
    let container = |it| json!({"name": it, "image": format!("{it}:{tag}"), "env": [{"name": "KEY", "value": "hunter2"}]});
    let spec = json!({"containers": (["web", "cache", "log"].map(container))});
    with(
        deployment(name),
        json!({"spec": {"template": {"spec": spec}}}),
    )
}

/// Fills a role as the controller of a whole cluster would.
fn aggregate(lab: &Lab, role: &str) {
    let path = format!("{ROLES}?labelSelector=rbac.authorization.k8s.io/aggregate-to-{role}");
    let parts = lab.direct.get(&path).ok();
    let parts = parts["items"].as_array().unwrap().iter();
    let rules = Value::from_iter(parts.flat_map(|it| it["rules"].as_array().unwrap().clone()));
    (lab.direct
        .merge(&format!("{ROLES}/{role}"), &json!({"rules": rules})))
    .ok();
}

#[test]
fn a_developer_learns_what_to_change_with_only_the_edit_role() {
    let plane = Plane::start(&[]);
    plane.install_crds();
    let (lab, dev) = (Lab::on(&plane), &plane.guest);
    let old = lab.direct.create(&with_containers("old", "latest")).ok();
    let policy = with(lab.policy(RULES), json!({"spec": {"background": true}}));
    let own = json!({"kind": "Policy", "metadata": {"name": "own"}});
    for policy in [policy, with(lab.policy(FOR_PODS_ALONE), own)] {
        lab.direct.create(&policy).ok();
    }
    let proxy = lab.serve().start();
    aggregate(&lab, "view");
    aggregate(&lab, "edit");
    let subject = json!({"kind": "User", "name": dev.name});
    (lab.direct
        .create(&binding("RoleBinding", "edit", "edit", subject.clone())))
    .ok();
    let (proxied, direct) = (proxy.client(dev), lab.server.client(dev));
    let report = format!(
        "/apis/wgpolicyk8s.io/v1alpha2/namespaces/{{ns}}/policyreports/{}",
        old["metadata"]["uid"].as_str().unwrap()
    );
    eventually("the developer reads the report", || {
        direct.get(&report).succeeded()
    });

    // One denial names all three, on either path.
    let offenders = [
        r#"container "web": /spec/template/spec/containers/0/image/ is "web:latest", expected "!*:latest""#,
        r#"container "cache": /spec/template/spec/containers/1/image/ is "cache:latest""#,
        r#"container "log": /spec/template/spec/containers/2/image/ is "log:latest""#,
    ];
    let faulty = with_containers("api", "latest");
    for client in [&proxied, &direct] {
        let reply = client.create(&faulty);
        let (kyvernos, ours) = reply.failed(403).split_once("What to change:").unwrap();
        assert_mentions(kyvernos, &["rule autogen-pinned failed at path /image/"]);
        assert_mentions(ours, &offenders);
        assert!(!ours.contains("hunter2"));
    }
    let fixed = proxied.create(&with_containers("api", "1"));
    assert_eq!((fixed.succeeded(), fixed.warnings()), (true, String::new()));

    // Writes that are admitted, and whose Pods will not be.
    let warning = lab
        .server
        .fill("new Pods of this Deployment would be denied by policy {ns}/pinned");
    let restart = proxy.kubectl(dev, "rollout restart deploy/old").ok();
    assert_eq!(restart.matches(&warning).count(), 1, "{restart}");
    let scaled = proxy.kubectl(dev, "scale deploy/old --replicas=3").ok();
    assert_mentions(&scaled, &[&warning]);
    assert!(!scaled.contains("validation"), "{scaled}");
    let restarted =
        json!({"annotations": {"kubectl.kubernetes.io/restartedAt": "2030-01-01T00:00:00Z"}});
    let restart = json!({"spec": {"template": {"metadata": restarted}}});
    assert_mentions(&direct.merge(&path(&old), &restart).warnings(), &[&warning]);
    let mut turn = 0;
    eventually("an update is left to the server", || {
        turn += 1;
        let label = json!({"metadata": {"labels": {"turn": turn.to_string()}}});
        let reply = proxied.merge(&path(&old), &label);
        assert_mentions(&reply.warnings(), &[&warning]);
        !proxy
            .metrics()
            .contains("kubegate_delegated_writes_total 0")
    });
    let mut uncopied = deployment("job");
    uncopied["spec"]["template"]["spec"]["containers"][0]["workingDir"] = "/tmp".into();
    assert_mentions(
        &proxied.create(&uncopied).warnings(),
        &["denied by policy own/no-workdir"],
    );

    // The controller's Event is on a ReplicaSet, which the Deployment owns.
    let owner = json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": "old", "uid": old["metadata"]["uid"]});
    let set = json!({"kind": "ReplicaSet", "metadata": {"ownerReferences": [owner]}});
    let set = lab.direct.create(&with(deployment("old-1"), set)).ok();
    let about = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "old-1", "namespace": lab.namespace, "uid": set["metadata"]["uid"]});
    let event = json!({"involvedObject": about, "type": "Warning", "reason": "FailedCreate", "message": "Error creating: no"});
    lab.direct
        .create(&with(named("v1", "Event", "e"), event))
        .ok();

    let laptop = Laptop::with(&lab.server.kubeconfig(dev));
    laptop.home.write("api.json", faulty.to_string());
    let unseen = "could not see clusterpolicies";
    let as_plugin = "ln -sf $(command -v kubegate) kubectl-gate && PATH=$PATH:$PWD kubectl gate";
    let why = laptop.run(&format!("{as_plugin} -n {} why deploy/old", lab.namespace));
    let why = why.ends(
        1,
        &["/old is blocked", "FailedCreate ReplicaSet/old-1", unseen],
    );
    assert_mentions(&why.out, &offenders);
    laptop
        .run(&format!("{as_plugin} why --help"))
        .ends(0, &["Usage: kubectl gate why"]);
    laptop
        .run("kubegate why deployment api")
        .ends(0, &["is not blocked"]);
    laptop
        .run("kubegate why deploy/none")
        .ends(2, &["was not found"]);
    let apply = "kubegate apply --cluster --explain -r api.json";
    laptop.run(apply).ends(1, &[unseen, offenders[2]]);
    laptop
        .run("kubegate compare -f api.json")
        .ends(0, &[unseen, "you may read (1)", "denied"]);

    // A viewer can make no dry run, so the answer rests on reports and on what is shared.
    lab.direct
        .delete("/apis/rbac.authorization.k8s.io/v1/namespaces/{ns}/rolebindings/edit")
        .ok();
    (lab.direct
        .create(&binding("RoleBinding", "view", "view", subject.clone())))
    .ok();
    eventually("the developer only views", || {
        let why = laptop.run("kubegate why deploy/old");
        why.err.contains("could not try a new Pod") && why.out.contains("/autogen-pinned (fail)")
    });
    let shared = binding(
        "ClusterRoleBinding",
        "shared",
        "kubegate:view-cluster-policies",
        subject,
    );
    lab.direct.create(&shared).ok();
    eventually("cluster policies are shared", || {
        direct
            .get("/apis/kyverno.io/v1/clusterpolicies")
            .succeeded()
    });
    let why = laptop.run("kubegate why deploy/old").ends(1, &offenders);
    assert!(!why.err.contains("could not see"), "{why:?}");
}
