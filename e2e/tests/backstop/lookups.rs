//! Native policies follow what their rules look up.

use serde_json::{Value, json};

use super::denies;
use crate::support::*;

const RULES: &str = r#"
- name: listed-colors
  match: {resources: {kinds: [ConfigMap], namespaces: ['{ns}'], names: [listed]}}
  context: [{name: palette, configMap: {name: palette, namespace: '{ns}'}}]
  validate:
    deny: {conditions: [{key: '{{ request.object.data.color }}', operator: AnyNotIn, value: '{{ palette.data.color }}'}]}
- name: from-params
  match: {resources: {kinds: [ConfigMap], namespaces: ['{ns}'], names: [param]}}
  validate:
    cel:
      paramKind: {apiVersion: v1, kind: ConfigMap}
      paramRef: {name: palette, namespace: '{ns}', parameterNotFoundAction: Deny}
      expressions: [{expression: "params.data.color.contains(object.data.color)"}]
- name: of-the-namespace
  match: {resources: {kinds: [ConfigMap], namespaces: ['{ns}'], names: [own]}}
  context:
  - name: color
    apiCall: {urlPath: '/api/v1/namespaces/{{ request.namespace }}', jmesPath: "metadata.labels.color || 'none'"}
  validate: {pattern: {data: {color: '{{ color }}'}}}
- name: keepers-only
  match: {resources: {kinds: [ConfigMap], namespaces: ['{ns}'], names: [kept]}}
  exclude: {clusterRoles: ['{ns}-keeper']}
  validate: {deny: {}}
"#;

fn follows_its_lookups(lab: &Lab) {
    let palette = |colors: Value| config_map("palette", &colors.to_string());
    let _proxy = lab.enforce(RULES);
    let tom = lab.server.client(&lab.plane.tom);
    let allows = |name: &str, color: &str| !denies(&tom, &config_map(name, color));
    for name in ["listed", "param"] {
        eventually("a missing ConfigMap denies", || !allows(name, "red"));
    }
    lab.direct.create(&palette(json!(["red", "blue"]))).ok();
    for name in ["listed", "param"] {
        eventually("the list is in force", || {
            allows(name, "red") && !allows(name, "green")
        });
    }
    lab.direct.put(&palette(json!(["green"]))).ok();
    for name in ["listed", "param"] {
        eventually("the new list is", || {
            !allows(name, "red") && allows(name, "green")
        });
    }

    assert!(!allows("own", "red"));
    lab.direct
        .put(&labelled(namespace(&lab.namespace), "color", "red"))
        .ok();
    eventually("the label counts", || allows("own", "red"));
    assert!(!allows("own", "blue"));

    assert!(!allows("kept", "red"));
    let role = format!("{}-keeper", lab.namespace);
    let keepers = binding(
        "RoleBinding",
        "keepers",
        &role,
        json!({"kind": "Group", "name": "dev"}),
    );
    lab.direct.create(&keepers).ok();
    eventually("the binding counts", || allows("kept", "red"));
    assert!(denies(&lab.direct, &config_map("kept", "red")));
    lab.direct.delete(&path(&keepers)).ok();
    eventually("it no longer does", || !allows("kept", "red"));
}

#[test]
fn native_policies_follow_config_maps_namespaces_and_bindings() {
    follows_its_lookups(&Lab::new().firewalled());
}

#[test]
fn match_conditions_follow_config_maps_namespaces_and_bindings() {
    follows_its_lookups(&Lab::new());
}
