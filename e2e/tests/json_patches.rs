//! A JSON patch that adds beneath lists which do not exist yet.

use serde_json::json;

use crate::support::*;

const TERMS: &str =
    "/spec/affinity/nodeAffinity/requiredDuringSchedulingIgnoredDuringExecution/nodeSelectorTerms";

#[test]
fn a_pod_with_no_affinity_is_stored_with_the_term_that_a_patch_adds_to() {
    let lab = Lab::new();
    let proxy = lab.enforce(&format!(
        "
- name: zone
  match: {{any: [{{resources: {{kinds: [Pod], namespaces: ['{{ns}}'], operations: [CREATE]}}}}]}}
  mutate:
    patchesJson6902: '[{{op: add, path: {TERMS}/-1/matchExpressions/-1, value: {{key: zone, operator: Exists}}}}]'
"
    ));
    let created = proxy.client(&lab.plane.tom).create(&pod("p")).ok();
    let stored = lab.direct.get(&path(&created)).ok();
    assert_eq!(
        stored.pointer(TERMS),
        Some(&json!([{"matchExpressions": [{"key": "zone", "operator": "Exists"}]}]))
    );
}
