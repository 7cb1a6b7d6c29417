//! A controller that applies the same manifests again and again, with a service account's token.

use serde_json::{Value, json};

use super::*;

const RULES: &str = "
- name: label
  match: {any: [{resources: {kinds: [Deployment, Service, ConfigMap], namespaces: ['{ns}']}}]}
  mutate: {patchStrategicMerge: {metadata: {labels: {seen: 'yes', +(team): nobody}}}}
- name: items-and-defaults
  match: {any: [{resources: {kinds: [Deployment], namespaces: ['{ns}']}}]}
  mutate:
    patchStrategicMerge:
      spec:
        template:
          spec:
            +(priorityClassName): usual
            containers:
              - {name: app, image: 'mirror.example/app:1', env: [{name: REGION, value: north}]}
              - {name: sidecar, image: 'registry.example/sidecar:1'}
- name: defaults-in-items
  match: {any: [{resources: {kinds: [Deployment], namespaces: ['{ns}']}}]}
  mutate:
    patchStrategicMerge:
      spec: {template: {spec: {containers: [{(name): app, resources: {requests: {+(cpu): 100m}}}]}}}
- name: at-birth
  match: {any: [{resources: {kinds: [Deployment, Service, ConfigMap], namespaces: ['{ns}'], operations: [CREATE]}}]}
  mutate: {patchStrategicMerge: {metadata: {annotations: {born: '{{ request.uid }}'}}}}
- name: item-at-birth
  match: {any: [{resources: {kinds: [Deployment], namespaces: ['{ns}'], operations: [CREATE]}}]}
  mutate:
    patchesJson6902: '[{op: add, path: /spec/template/spec/volumes/-, value: {name: scratch, emptyDir: {medium: Memory}}}]'
";

/// The objects of one application, as its repository holds them.
fn manifests(name: &str) -> [Value; 3] {
    let container = json!({"name": "app", "image": "registry.example/app:1", "env": [{"name": "MODE", "value": "fast"}]});
    let pod = json!({"containers": [container], "volumes": [{"name": "own", "emptyDir": {}}]});
    [
        with(
            deployment(name),
            json!({"spec": {"template": {"spec": pod}}}),
        ),
        service(name),
        labelled(config_map(name, "blue"), "team", "shop"),
    ]
}

struct Controller<'a> {
    lab: &'a Lab<'a>,
    account: User,
}

impl<'a> Controller<'a> {
    fn new(lab: &'a Lab<'a>) -> Self {
        let account = lab.service_account("controller");
        let subject =
            json!({"kind": "ServiceAccount", "name": "controller", "namespace": lab.namespace});
        let grant = binding("RoleBinding", "controller", "cluster-admin", subject);
        lab.direct.create(&grant).ok();
        let client = lab.server.client(&account);
        eventually("it has its rights", || client.get(PODS).succeeded());
        Self { lab, account }
    }

    fn kubectl(&self, proxy: &Proxy, command: &str, name: &str) -> String {
        let list = json!({"apiVersion": "v1", "kind": "List", "items": manifests(name)});
        let file = (self.lab.files).write(&format!("{name}.json"), list.to_string());
        let line = format!("{command} --filename {file}");
        proxy.kubectl(&self.account, &line).ok()
    }

    fn stored(&self, name: &str) -> [Value; 3] {
        manifests(name).map(|object| self.lab.direct.get(&path(&object)).ok())
    }

    /// Applies for the first time, and asserts that each rule had its effect once.
    fn install(&self, proxy: &Proxy, name: &str, mode: &str) {
        self.kubectl(proxy, &format!("apply{mode}"), name);
        let stored = self.stored(name);
        for (object, team) in stored.iter().zip(["nobody", "nobody", "shop"]) {
            assert_eq!(
                object["metadata"]["labels"],
                json!({"seen": "yes", "team": team})
            );
            assert!(object["metadata"]["annotations"]["born"].is_string());
        }
        let pod = &stored[0]["spec"]["template"]["spec"];
        let containers = pod["containers"].as_array().unwrap();
        let app = containers.iter().find(|it| it["name"] == "app").unwrap();
        let lengths = [&pod["containers"], &pod["volumes"], &app["env"]];
        assert_eq!(lengths.map(|list| list.as_array().unwrap().len()), [2; 3]);
        assert_eq!(app["resources"]["requests"]["cpu"], "100m");
        assert_eq!(app["image"], "mirror.example/app:1");
        assert_eq!(pod["priorityClassName"], "usual");
    }

    /// Equal objects have the same resourceVersion and generation too.
    fn assert_no_drift(&self, proxy: &Proxy, name: &str, mode: &str) {
        let before = self.stored(name);
        for round in 1..=2 {
            assert_eq!(
                self.kubectl(proxy, &format!("diff{mode}"), name),
                "",
                "{name}"
            );
            self.kubectl(proxy, &format!("apply{mode}"), name);
            for (before, after) in before.iter().zip(self.stored(name)) {
                assert_eq!(
                    json_patch::diff(before, &after).0,
                    [],
                    "{name}, round {round}"
                );
            }
        }
    }
}

const MODES: [(&str, &str); 3] = [
    (
        "forced",
        " --server-side --force-conflicts --field-manager controller",
    ),
    ("server", " --server-side"),
    ("client", ""),
];

fn applies_without_drift(controller: &Controller, proxy: &Proxy) {
    for (name, mode) in MODES {
        controller.install(proxy, name, mode);
        controller.assert_no_drift(proxy, name, mode);
    }
}

fn with_live_webhook(lab: &Lab, rules: &str) -> Proxy {
    let proxy = lab.serve().rules(rules).webhook().start();
    eventually("the webhook mutates", || {
        dry_run(&lab.direct, &config_map("c", "blue")).body["metadata"]["labels"]["seen"] == "yes"
    });
    proxy
}

#[test]
fn applying_again_through_the_proxy_alone_changes_nothing() {
    let lab = Lab::new().proxy_only();
    applies_without_drift(&Controller::new(&lab), &lab.enforce(RULES));
}

#[test]
fn applying_again_with_the_webhook_live_changes_nothing() {
    let plane = plane();
    let lab = Lab::on(&plane).proxy_only();
    applies_without_drift(&Controller::new(&lab), &with_live_webhook(&lab, RULES));
}

#[test]
fn an_apply_after_the_firewall_opens_changes_nothing() {
    let plane = plane();
    let lab = Lab::on(&plane).proxy_only();
    let controller = Controller::new(&lab);
    let proxy = lab.enforce(RULES);
    for (name, mode) in MODES {
        controller.install(&proxy, name, mode);
    }
    drop(proxy);
    let proxy = with_live_webhook(&lab, RULES);
    // The manager stops owning what the webhook now adds, and that is one more version.
    let content = |name| {
        let bookkeeping = json!({"metadata": {"managedFields": null, "resourceVersion": null}});
        (controller.stored(name)).map(|object| with(object, bookkeeping.clone()))
    };
    for (name, mode) in MODES {
        let before = content(name);
        controller.kubectl(&proxy, &format!("apply{mode}"), name);
        for (before, after) in before.iter().zip(content(name)) {
            assert_eq!(json_patch::diff(before, &after).0, [], "{name}");
        }
        controller.assert_no_drift(&proxy, name, mode);
    }
}

#[test]
fn an_immutable_addition_outlasts_the_firewall_and_an_update_is_mutated_once() {
    const MORE: &str = "
- name: selector-at-birth
  match: {any: [{resources: {kinds: [Deployment], namespaces: ['{ns}'], operations: [CREATE]}}]}
  mutate:
    patchStrategicMerge:
      spec: {selector: {matchLabels: {tier: web}}, template: {metadata: {labels: {tier: web}}}}
- name: tally
  match: {any: [{resources: {kinds: [Deployment, ConfigMap], namespaces: ['{ns}']}}]}
  mutate:
    patchStrategicMerge:
      metadata: {annotations: {tally: \"{{ request.object.metadata.annotations.tally || '' }}I\"}}
";
    let plane = plane();
    let lab = Lab::on(&plane).proxy_only();
    let (controller, rules) = (Controller::new(&lab), [RULES, MORE].concat());
    controller.install(&lab.enforce(&rules), "app", " --server-side");
    let before = controller.stored("app");
    controller.kubectl(
        &with_live_webhook(&lab, &rules),
        "apply --server-side",
        "app",
    );
    let after = controller.stored("app");
    assert_eq!(after[0]["spec"]["selector"]["matchLabels"]["tier"], "web");
    for index in [0, 2] {
        let notes = &after[index]["metadata"]["annotations"];
        assert_eq!(notes["tally"], "I");
        assert_eq!(
            notes["born"],
            before[index]["metadata"]["annotations"]["born"]
        );
    }
}
