//! A MutatingAdmissionPolicy makes of an object what the engine makes of it.

use serde_json::{Value, json};

use super::generate::Generator;
use super::{NATIVE_MUTATION, mutating_plane};
use super::{condition_of, denies};
use crate::support::*;

const POLICIES: usize = 14;
const OBJECTS: usize = 12;

const TIERS: &str = "
- name: default-tier
  match: {resources: {kinds: [ConfigMap], namespaces: ['{ns}']}}
  mutate: {patchStrategicMerge: {metadata: {labels: {+(tier): basic}}}}
- name: known-tier
  match: {resources: {kinds: [ConfigMap], namespaces: ['{ns}']}}
  validate: {message: unknown tier, pattern: {metadata: {labels: {tier: basic | gold}}}}
- name: counts
  match: {resources: {kinds: [Secret], namespaces: ['{ns}']}}
  mutate: {patchStrategicMerge: {metadata: {labels: {marks: '{{ request.object.metadata.labels.marks }}x'}}}}";

fn tried(client: &Client, object: &Value) -> Value {
    client
        .post(&format!("{}?dryRun=All", collection(object)), object)
        .ok()
}

impl Generator {
    fn merge_patch(&mut self) -> Value {
        let mut some = |choices: &[Value]| {
            let picked = (0..self.0.usize(..3)).map(|_| self.pick(choices));
            Vec::from_iter(picked).into_iter().fold(json!({}), with)
        };
        let metadata = some(&[
            json!({"labels": {"+(tier)": "basic"}}),
            json!({"labels": {"team": "red"}}),
            json!({"+(annotations)": {"x.io/a.b": "it's \"so\""}}),
            json!({"annotations": {"by": "{{ request.userInfo.username }}"}}),
            json!({"annotations": {"+(app)": "{{ request.object.spec.hostname || 'none' }}"}}),
        ]);
        let container = some(&[
            json!({"imagePullPolicy": "Always"}),
            json!({"+(workingDir)": "/work"}),
            json!({"securityContext": {"+(runAsUser)": 1000}}),
            json!({"+(securityContext)": {"runAsNonRoot": true}}),
            json!({"resources": {"limits": {"+(memory)": "64Mi"}}}),
        ]);
        let mut spec = some(&[
            json!({"+(tolerations)": [{"key": "spot", "operator": "Exists"}]}),
            json!({"securityContext": {"fsGroup": 7}}),
            json!({"(dnsPolicy)": "Default"}),
            json!({"+(subdomain)": "sub"}),
        ]);
        let anchor = self.pick(&[
            json!({"(name)": "*"}),
            json!({"(image)": "*:latest"}),
            json!({"(name)": "!a"}),
        ]);
        spec[self.pick(&["containers", "containers", "initContainers"])] =
            json!([with(anchor, container)]);
        json!({"metadata": metadata, "spec": spec})
    }

    fn pod(&mut self) -> Value {
        let mut container = |name: &str| {
            let own = self.pick(&[
                json!({}),
                json!({"workingDir": "/own"}),
                json!({"securityContext": {"runAsUser": 5}}),
                json!({"securityContext": {"privileged": true}, "resources": {"limits": {"memory": "1Gi"}}}),
            ]);
            with(
                own,
                json!({"name": name, "image": self.pick(&["app:1", "app:latest"])}),
            )
        };
        let containers = json!({"containers": [container("a"), container("b")], "initContainers": [container("i")]});
        let mut pod = with(pod("p"), json!({"spec": containers}));
        for _ in 0..3 {
            let extra = self.pick(&[
                json!({"metadata": {"labels": {"tier": "gold"}}}),
                json!({"metadata": {"annotations": {"app": "own"}}}),
                json!({"spec": {"initContainers": null}}),
                json!({"spec": {"dnsPolicy": "Default", "hostname": "host"}}),
                json!({"spec": {"subdomain": "own", "securityContext": {"fsGroup": 1}}}),
            ]);
            pod = with(pod, extra);
        }
        pod
    }
}

/// The engine moves the containers that it patches to the front, as Kyverno does.
fn comparable(mut pod: Value) -> Value {
    pod["spec"]["containers"]
        .as_array_mut()
        .unwrap()
        .sort_by_key(|it| it["name"].to_string());
    json!([
        pod["metadata"]["labels"],
        pod["metadata"]["annotations"],
        pod["spec"]
    ])
}

#[test]
fn the_api_server_mutates_as_the_engine_does() {
    let mut generator = Generator::seeded();
    let plane = Plane::start(NATIVE_MUTATION);
    let lab = Lab::on(&plane).with_client_certificates().firewalled();
    lab.make_administrator(&plane.carol);
    let mut policies = Vec::new();
    for name in (0..POLICIES).map(|number| format!("m{number}")) {
        lab.direct.create(&namespace(&name)).ok();
        let account = with(
            named("v1", "ServiceAccount", "default"),
            json!({"automountServiceAccountToken": false}),
        );
        lab.direct
            .post(
                &format!("/api/v1/namespaces/{name}/serviceaccounts"),
                &account,
            )
            .ok();
        let rule = json!({
            "name": "r", "match": {"resources": {"kinds": ["Pod"], "namespaces": [name]}},
            "mutate": {"patchStrategicMerge": generator.merge_patch()},
        });
        let metadata = json!({"name": name, "annotations": {"pod-policies.kyverno.io/autogen-controllers": "none"}});
        policies.push(with(
            lab.policy("[]"),
            json!({"metadata": metadata, "spec": {"rules": [rule]}}),
        ));
    }
    let all = [
        policies.clone(),
        vec![with(lab.policy(TIERS), json!({"metadata": {"name": "z"}}))],
    ]
    .concat();
    let proxy = lab
        .serve()
        .policy(&json!({"apiVersion": "v1", "kind": "List", "items": all}))
        .start();
    eventually("validation is native too", || {
        denies(
            &lab.direct,
            &labelled(config_map("c", "red"), "tier", "tin"),
        )
    });
    eventually("the policy that was written last mutates", || {
        let reply = (lab.direct).post(
            &format!("{CONFIG_MAPS}?dryRun=All"),
            &config_map("c", "red"),
        );
        reply.body["metadata"]["labels"]["tier"] == "basic"
    });
    let natives = lab
        .direct
        .get("/apis/admissionregistration.k8s.io/v1beta1/mutatingadmissionpolicies")
        .ok();
    let is_native = |name: &str| {
        natives
            .to_string()
            .contains(&format!("clusterpolicy.{name}\""))
    };

    let (proxied, direct) = (proxy.client(&plane.carol), lab.server.client(&plane.carol));
    let (mut translated, mut changed) = (0, 0);
    for (number, policy) in policies
        .iter()
        .enumerate()
        .filter(|(it, _)| is_native(&format!("m{it}")))
    {
        translated += 1;
        for _ in 0..OBJECTS {
            let sent = generator.pod();
            let made = |client: &Client, namespace: &str| {
                comparable(
                    client
                        .post(
                            &format!("/api/v1/namespaces/{namespace}/pods?dryRun=All"),
                            &sent,
                        )
                        .ok(),
                )
            };
            let by_server = made(&direct, &format!("m{number}"));
            assert_eq!(
                by_server,
                made(&proxied, &format!("m{number}")),
                "{sent}\n{policy}"
            );
            changed += usize::from(
                by_server[0] != sent["metadata"]["labels"]
                    || by_server[1] != sent["metadata"]["annotations"],
            );
        }
    }
    assert!(
        translated * 2 > POLICIES && changed > POLICIES,
        "{translated} rules changed {changed} Pods"
    );
}

#[test]
fn a_translated_mutation_holds_on_every_path_and_another_runs_once() {
    let plane = mutating_plane();
    let lab = Lab::on(&plane).with_client_certificates();
    let (proxy, policy) = (lab.serve().start(), lab.policy(TIERS));
    lab.direct.create(&policy).ok();
    let tier = |client: &Client| {
        tried(client, &config_map("c", "red"))["metadata"]["labels"]["tier"].clone()
    };
    assert_mentions(
        &condition_of(&lab, &policy, "Backstop", "PartlyEnforced"),
        &["rule counts is left out", "reads what it writes"],
    );
    let secret = labelled(named("v1", "Secret", "s"), "marks", "a");
    eventually("both rules run", || {
        tried(&lab.direct, &secret)["metadata"]["labels"]["marks"] == "ax"
    });
    plane.await_admission();
    for client in [
        &proxy.client(&plane.tom),
        &proxy.client(&plane.carol),
        &lab.direct,
    ] {
        assert_eq!(tier(client), "basic");
        assert_eq!(tried(client, &secret)["metadata"]["labels"]["marks"], "ax");
    }

    let until = jiff::Timestamp::now() + jiff::SignedDuration::from_mins(10);
    let pause = with(
        named("v1", "ConfigMap", "kubegate-pause"),
        json!({"data": {"until": until.to_string(), "reason": "test"}}),
    );
    let home = "/api/v1/namespaces/kubegate/configmaps";
    lab.direct.post(home, &pause).ok();
    eventually("a pause stops the mutation", || {
        let reply = lab.direct.post(
            &format!("{CONFIG_MAPS}?dryRun=All"),
            &config_map("c", "red"),
        );
        reply.succeeded() && reply.body["metadata"]["labels"].is_null()
    });
    lab.direct.delete(&format!("{home}/kubegate-pause")).ok();
    eventually("it returns", || {
        denies(
            &lab.direct,
            &labelled(config_map("c", "red"), "tier", "tin"),
        )
    });
    eventually(
        "the native policy mutates before any webhook is called",
        || {
            let calls = || proxy.count("kubegate_requests_total{path=\"webhook\"");
            let before = calls();
            !denies(&lab.direct, &config_map("c", "red")) && calls() == before
        },
    );

    drop(proxy);
    assert_eq!(tier(&lab.direct), "basic");
}

#[test]
fn the_status_names_the_flags_that_bring_native_mutation() {
    let plane = super::own_plane();
    let lab = Lab::on(&plane).firewalled();
    let (_proxy, policy) = (lab.serve().start(), lab.policy(TIERS));
    lab.direct.create(&policy).ok();
    assert_mentions(
        &condition_of(&lab, &policy, "Backstop", "NotTranslated"),
        &[
            "rule default-tier is left out",
            NATIVE_MUTATION[0],
            "rule known-tier is left out",
        ],
    );
    assert_mentions(
        &condition_of(&lab, &policy, "DirectWritesJudged", "OnlyThroughProxy"),
        &["judged by nobody"],
    );
    assert_mentions(
        &lab.kubegate("doctor", "kubegate").text(),
        &["DIRECT WRITES", "nobody", NATIVE_MUTATION[0]],
    );
}

#[test]
fn a_patch_with_a_misspelt_field_fails_no_write() {
    let plane = mutating_plane();
    let lab = Lab::on(&plane).firewalled();
    let misspelt = "
- name: typo
  match: {resources: {kinds: [ConfigMap], namespaces: ['{ns}']}}
  mutate: {patchStrategicMerge: {imutable: true}}";
    let (_proxy, policy) = (lab.serve().start(), lab.policy(misspelt));
    lab.direct.create(&policy).ok();
    assert_mentions(
        &condition_of(&lab, &policy, "Backstop", "NotTranslated"),
        &["`imutable`"],
    );
    lab.direct.create(&config_map("c", "red")).ok();
}
