//! The engine and the API server agree on each function, for arguments of every type.

use serde_json::{Value, json};

use super::{denies, print};
use crate::support::*;

const NATIVES: &str = "/apis/admissionregistration.k8s.io/v1";

/// A key, an operator and a value, where `$a` and `$b` stand for two fields of the object.
#[rustfmt::skip]
const CONDITIONS: &[[&str; 3]] = &[
    ["to_number($a)", "GreaterThan", "`2`"],
    ["to_string(to_number($a))", "Equals", "'7'"],
    ["abs($a)", "Equals", "`3`"],
    ["add($a, `1`)", "GreaterThan", "`3`"],
    ["subtract(`10`, $a)", "Equals", "`3`"],
    ["multiply(length($a), `1.5`)", "GreaterThan", "`4`"],
    ["divide(`6`, $a)", "GreaterThan", "`1`"],
    ["divide($a, $b)", "GreaterThan", "`2.5`"],
    ["modulo($a, `2`)", "Equals", "`1`"],
    ["max($a)", "Equals", "`7`"],
    ["min([$a, $b])", "Equals", "$a"],
    ["regex_replace_all('h.*', $a, '')", "Equals", "'7'"],
    ["regex_replace_all('^[a-z]+-', $a, 'x')", "Equals", "'xone'"],
    ["regex_replace_all_literal('-', $a, '$1')", "Equals", "'app$1one'"],
    ["trim_prefix($a, 'app-')", "Equals", "'one'"],
    ["truncate($a, `3`)", "Equals", "'app'"],
    ["equal_fold($a, 'true')", "Equals", "`true`"],
    ["to_boolean($a)", "Equals", "`false`"],
    ["join('-', $a)", "Equals", "'app-one'"],
    ["label_match($a, $b)", "Equals", "`true`"],
    ["items($a, 'k', 'v')[?v == 'y'].k", "AnyIn", "`[\"y\"]`"],
    ["type($a)", "AnyIn", "`[\"number\", \"array\"]`"],
    ["$a", "AnyIn", "`[\"app\", [\"team/app\"]]`"],
    ["$a[] | [0]", "Equals", "'app'"],
    ["{x: $a}", "Equals", "$b"],
    ["merge($a, {y: `null`})", "NotEquals", "$b | merge(@, {y: null})"],
    ["base64_decode('YXBwLW9uZQ==')", "Equals", "$a"],
    ["$a && base64_decode('!')", "Equals", "'x'"],
];

#[rustfmt::skip]
const EXPRESSIONS: &[&str] = &[
    "isImage($a)",
    "image($a).registry() == 'index.docker.io'",
    "image($a).repository() in ['library/app', 'team/app']",
    "image($a).tag() == 'latest'",
    "image($a).containsDigest() || image($a).registry() == 'localhost:5000'",
    "[$a].map(it, image(it)).all(it, it.identifier().startsWith('sha256:') || it.identifier() == 'v1')",
    "jsonpatch.escapeKey($a) == 'team~1app'",
];

fn arguments() -> Vec<[Value; 2]> {
    let digest = format!("sha256:{}", "ab".repeat(32));
    let singles = json!([
        null,
        true,
        0,
        7,
        -3,
        2.5,
        "",
        "7",
        "1.5",
        "7h30m",
        "app-one",
        "TRUE",
        "false",
        [],
        [7, 2.5],
        ["app", "one"],
        [[], ["app"], "x"],
        {},
        "app",
        "team/app",
        "docker.io/app:v1",
        "a_b.c/app",
        "localhost:5000/app:v1",
        "Corp/app",
        "App",
        "app:",
        "[::1]/team/app",
        format!("app@{digest}"),
        format!("r.example/app:v1@{digest}"),
        "a".repeat(256),
    ]);
    let pairs = json!([
        ["1000Mi", "100Mi"], ["250m", "100m"], ["1Gi", "500M"], ["3", "0"], [9, 2], [1, 0], ["b", "a"],
        [{"x": "1"}, {"x": "1", "y": "y"}], [{"x": "2", "y": "y"}, {"x": "1"}], ["1", {"x": "1"}],
    ]);
    let singles = singles.as_array().unwrap().iter();
    let pairs = pairs.as_array().unwrap().iter();
    (singles.map(|it| [it.clone(), json!(2)]))
        .chain(pairs.map(|it| [it[0].clone(), it[1].clone()]))
        .collect()
}

fn policies(lab: &Lab, group: &str) -> Vec<Value> {
    let classic = CONDITIONS.iter().map(|[key, operator, value]| {
        let [key, value] =
            [key, value].map(|it| format!("{{{{ {} }}}}", fields(it, "request.object")));
        let rule = json!({
            "name": "r", "match": {"resources": {"kinds": [format!("{group}/v1/Widget")]}},
            "validate": {"deny": {"conditions": [{"key": key, "operator": operator, "value": value}]}},
        });
        with(lab.policy("[]"), json!({"spec": {"rules": [rule]}}))
    });
    let resources = json!({"apiGroups": [group], "apiVersions": ["v1"], "resources": ["widgets"], "operations": ["CREATE"]});
    let in_cel = EXPRESSIONS.iter().map(|expression| {
        json!({
            "apiVersion": "policies.kyverno.io/v1alpha1", "kind": "ValidatingPolicy",
            "spec": {
                "validationActions": ["Deny"], "matchConstraints": {"resourceRules": [resources]},
                "validations": [{"expression": fields(expression, "object"), "message": "no"}],
            },
        })
    });
    classic.chain(in_cel).collect()
}

fn fields(text: &str, object: &str) -> String {
    (text.replace("$a", &format!("{object}.spec.a"))).replace("$b", &format!("{object}.spec.b"))
}

#[test]
fn each_function_gives_the_engines_answer() {
    let plane = Plane::start(&[]);
    let lab = Lab::on(&plane).proxy_only();
    let sample = lab
        .define_widgets(&json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true}));
    let objects = arguments().into_iter().map(|[a, b]| {
        let mut object = sample.clone();
        object["spec"] = json!({"a": a, "b": b});
        object
    });
    let policies = policies(&lab, &format!("{}.example", lab.namespace));
    let undecided = compare(&lab, policies, objects);
    assert!(undecided.len() < 40, "{undecided:#?}");
}

/// Checks that both give each verdict of each policy, and gives the cases that the server cannot tell.
fn compare(lab: &Lab, policies: Vec<Value>, objects: impl Iterator<Item = Value>) -> Vec<String> {
    let name =
        |(number, policy)| with(policy, json!({"metadata": {"name": format!("f{number}x")}}));
    let policies = Vec::from_iter(policies.into_iter().enumerate().map(name));
    let all = json!({"apiVersion": "v1", "kind": "List", "items": policies});
    let file = lab.files.write("functions.json", all.to_string());
    let (natives, notes) = print(&[&file]);
    assert!(!notes.contains("left out"), "{notes}");
    // The server cuts a reply's warnings short, so a write meets only a few of the policies.
    let share = |name: &str| {
        let number = name.rsplit_once('f').unwrap().1.trim_end_matches('x');
        (number.parse::<usize>().unwrap() / 8).to_string()
    };
    let last = (lab.files).write("last.json", lab.policy(NO_PINK).to_string());
    let warns = |native: Value| {
        let labels = json!({"share": share(native["metadata"]["name"].as_str().unwrap())});
        let own = json!({"objectSelector": {"matchLabels": labels}});
        match native["kind"] == "ValidatingAdmissionPolicy" {
            true => native,
            false => with(
                native,
                json!({"spec": {"validationActions": ["Warn"], "matchResources": own}}),
            ),
        }
    };
    for native in natives.into_iter().map(warns).chain(print(&[&last]).0) {
        let plural = collection(&native).rsplit('/').next().unwrap().to_owned();
        lab.direct
            .post(&format!("{NATIVES}/{plural}"), &native)
            .ok();
    }
    eventually("the last policy is enforced", || {
        denies(&lab.direct, &config_map("c", "pink"))
    });
    let proxy = lab.serve().set("--policies", &file).start();
    let proxied = proxy.client(&lab.plane.admin);

    let (mut seen, mut undecided) = (vec![[false; 2]; policies.len()], Vec::new());
    for object in objects {
        let path = format!("{}?dryRun=All", collection(&object));
        let judged = proxied.post(&path, &object);
        let message = judged.body["message"].as_str().unwrap_or_default();
        let warnings = String::from_iter((0..policies.len().div_ceil(8)).map(|share| {
            let object = labelled(object.clone(), "share", &share.to_string());
            let reply = lab.direct.post(&path, &object);
            assert!(reply.succeeded(), "{reply}");
            reply.warnings()
        }));
        for (policy, seen) in policies.iter().zip(&mut seen) {
            let name = policy["metadata"]["name"].as_str().unwrap();
            let mut said = warnings.split("Validation failed for");
            let said = said.find(|it| it.contains(&format!("policy.{name}'")));
            let case = format!("{object}: {}\n{said:?}", policy["spec"]);
            assert!(!case.contains("resulted in error"), "{case}");
            if said.is_some_and(|it| it.contains("cannot judge")) {
                undecided.push(format!("{name} {object}"));
                continue;
            }
            assert_eq!(said.is_some(), message.contains(name), "{case}\n{message}");
            seen[usize::from(said.is_some())] = true;
        }
    }
    let one_sided = seen.iter().position(|it| *it != [true; 2]);
    assert_eq!(one_sided, None, "{:?}", one_sided.map(|it| &policies[it]));
    undecided
}

const LOOKUPS: &str = r#"
- apiVersion: policies.kyverno.io/v1alpha1
  kind: ValidatingPolicy
  metadata: {name: '{ns}-listed'}
  spec:
    validationActions: [Deny]
    matchConstraints:
      resourceRules: [{apiGroups: [''], apiVersions: [v1], resources: [configmaps], operations: [CREATE], resourceNames: [listed]}]
    matchConditions: [{name: own, expression: "request.namespace == '{ns}'"}]
    validations:
    - expression: object.data.color == resource.Get('v1', 'configmaps', '{ns}', 'palette').data.color
- apiVersion: kyverno.io/v1
  kind: ClusterPolicy
  metadata: {name: '{ns}-kept'}
  spec:
    validationFailureAction: Enforce
    background: false
    rules:
    - name: may-read-nodes
      match: {resources: {kinds: [ConfigMap], namespaces: ['{ns}'], names: [kept]}}
      validate:
        cel:
          expressions:
          - expression: >-
              authorizer.requestResource.check('create').allowed() && authorizer.path('/version').check('get').allowed()
              && (object.data.color != 'red' || authorizer.group('').resource('nodes').check('list').allowed())
"#;

#[test]
fn cel_reads_a_config_map_and_asks_the_authorizer() {
    let lab = Lab::new().firewalled();
    let items = yaml(&LOOKUPS.replace("{ns}", &lab.namespace));
    let all = json!({"apiVersion": "v1", "kind": "List", "items": items});
    let _proxy = lab.serve().policy(&all).start();
    let tom = lab.server.client(&lab.plane.tom);
    let allows = |name: &str, color: &str| !denies(&tom, &config_map(name, color));
    eventually("a missing ConfigMap denies", || !allows("listed", "red"));
    lab.direct.create(&config_map("palette", "red")).ok();
    eventually("it is in force", || allows("listed", "red"));
    assert!(!allows("listed", "blue"));

    eventually("a developer is denied", || !allows("kept", "red"));
    assert!(allows("kept", "blue"));
    assert!(!denies(&lab.direct, &config_map("kept", "red")));
}

/// Each holds for the first Pod and not for the second, and has an error for a Pod with none of these fields.
#[rustfmt::skip]
const OF_A_POD: &[&str] = &[
    "add($.securityContext.runAsUser, `1`) == `8`",
    "modulo($.securityContext.runAsUser, `7`) == `0`",
    "divide($.securityContext.runAsUser, `2`) > `3`",
    "max($.securityContext.supplementalGroups) == `5`",
    "to_number(regex_replace_all('^host', $.hostname, '1')) == `12`",
    "truncate(join('', $.containers[0].args), `1`) == 'a'",
    "label_match($.nodeSelector, {os: 'linux'})",
];

#[test]
fn functions_take_the_optional_fields_of_a_built_in_kind() {
    let lab = Lab::new().firewalled();
    let rule = |(number, condition): (usize, &&str)| {
        let resources = format!("{{kinds: [Pod], namespaces: ['{{ns}}'], names: [p{number}]}}");
        let condition = condition.replace('$', "request.object.spec");
        deny_when(&format!("r{number}"), &resources, &condition)
    };
    let _proxy = lab.enforce(&String::from_iter(OF_A_POD.iter().enumerate().map(rule)));
    let spec = |user: u32, host: &str, word: &str| {
        json!({"spec": {
            "securityContext": {"runAsUser": user, "supplementalGroups": [2, user - 2]},
            "hostname": host, "nodeSelector": {"os": if word == "ab" { "linux" } else { "other" }},
            "containers": [{"name": "c", "image": "app:1", "args": [word]}],
        }})
    };
    for (number, condition) in OF_A_POD.iter().enumerate() {
        let bare = pod(&format!("p{number}"));
        let [first, second] =
            [spec(7, "host2", "ab"), spec(6, "host", "b")].map(|it| with(bare.clone(), it));
        eventually(condition, || denies(&lab.direct, &first));
        assert!(!denies(&lab.direct, &second), "{condition}");
        assert!(denies(&lab.direct, &bare), "{condition}");
    }
}
