//! `validate.assert` is enforced on every path.

use serde_json::json;

use crate::support::*;

const RULES: &str = "
- name: pinned
  match: {any: [{resources: {kinds: [Pod], namespaces: ['{ns}']}}]}
  context: [{name: wanted, variable: {value: IfNotPresent}}]
  validate:
    assert: {object: {spec: {~.containers: {imagePullPolicy: ($wanted)}}}}
";

#[test]
fn a_tree_judges_the_defaulted_pod_and_template_through_the_proxy_and_around_it() {
    let lab = Lab::new();
    let proxy = lab.enforce(RULES);
    let floating = json!({"spec": {"containers": [{"name": "app", "image": "app"}]}});
    let bad_pod = with(pod("bad"), floating.clone());
    let bad_deployment = with(deployment("bad"), json!({"spec": {"template": floating}}));
    let dry_run = format!("{}?dryRun=All", collection(&bad_pod));
    eventually("the webhook is called", || {
        !lab.direct.post(&dry_run, &bad_pod).succeeded()
    });
    for (name, client) in [("a", &proxy.client(&lab.plane.tom)), ("b", &lab.direct)] {
        client.create(&pod(name)).ok();
        client.create(&deployment(name)).ok();
        assert_mentions(
            client.create(&bad_pod).failed(403),
            &["object.spec.containers[0].imagePullPolicy"],
        );
        client.create(&bad_deployment).denied_by("autogen-pinned");
        client.delete(&path(&pod(name))).ok();
    }
}
