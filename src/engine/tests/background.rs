//! Generate and mutate-existing rules.

use super::*;
use crate::admission::report::redact::publishable;
use crate::k8s::reference::ObjectReference;

const OBJECTS: &str = "
- {kind: Secret, metadata: {namespace: home, name: pull, uid: u1, resourceVersion: '7', finalizers: [f],
     ownerReferences: [{uid: o}], managedFields: [{}], creationTimestamp: t, deletionTimestamp: t,
     labels: {a: b, generate.kyverno.io/policy-name: other},
     annotations: {a: b, kubegate.io/source: x, kubectl.kubernetes.io/last-applied-configuration: hunter2}},
   data: {key: hunter2}}
- {kind: ConfigMap, metadata: {namespace: team, name: one}, data: {a: '1'}}
- {kind: ConfigMap, metadata: {namespace: team, name: two}, data: {a: '2'}}
- {kind: ConfigMap, metadata: {namespace: home, name: one}, data: {a: '3'}}
- {kind: Node, metadata: {name: big}}";
const CORE: &str = "{resources: [{name: configmaps, kind: ConfigMap, namespaced: true},
  {name: secrets, kind: Secret, namespaced: true}, {name: nodes, kind: Node, namespaced: false}]}";
const MATCH: &str = "match: {any: [{resources: {kinds: [Thing]}}]}";
const LABEL: &str = "patchStrategicMerge: {metadata: {labels: {seen: 'yes'}}}";

/// Serves `OBJECTS`, one to a page, and ignores selectors.
#[derive(Default)]
struct Store(RefCell<Vec<String>>);

impl Lookups for Store {
    fn namespace(&self, _: &str) -> Result<Arc<Value>, LookupError> {
        panic!("no rule here selects namespaces")
    }

    fn config_map(&self, _: &str, _: &str) -> Result<Arc<Value>, LookupError> {
        panic!("sources and targets must not come from the cache")
    }

    fn service_call(&self, _: &ServiceCall) -> Result<Value, LookupError> {
        panic!("no rule here calls a service")
    }

    fn roles(&self, _: &UserInfo, _: &str) -> Result<Roles, LookupError> {
        Ok(Roles::default())
    }

    fn api_call(&self, url: &str, _: Option<&Value>) -> Result<Value, LookupError> {
        match url {
            "/api/v1" => return Ok(parse(CORE)),
            "/apis" => {
                let groups = "{groups: [{versions: [{groupVersion: down.io/v1}]}, {versions: [{groupVersion: up.io/v2}]}]}";
                return Ok(parse(groups));
            }
            "/apis/down.io/v1" => return Err(LookupError::Failed("unavailable".into())),
            "/apis/up.io/v2" => {
                return Ok(parse(
                    "{resources: [{name: toys, kind: Toy, namespaced: true}]}",
                ));
            }
            _ => self.0.borrow_mut().push(url.to_owned()),
        }
        let (path, query) = url.split_once('?').unwrap_or((url, ""));
        let mut listed = Vec::new();
        for mut object in parse(OBJECTS).as_array().unwrap().clone() {
            object["apiVersion"] = "v1".into();
            let at = ObjectReference::to(&object);
            let resource = at.kind.to_lowercase() + "s";
            let everywhere = format!("/api/v1/{resource}");
            let own = match at.namespace.as_str() {
                "" => everywhere.clone(),
                namespace => format!("/api/v1/namespaces/{namespace}/{resource}"),
            };
            if path == format!("{own}/{}", at.name) {
                return Ok(object);
            } else if path == format!("{own}/{}/scale", at.name) {
                return Ok(json!({"kind": "Scale", "metadata": object["metadata"]}));
            }
            listed.extend((path == own || path == everywhere).then_some(object));
        }
        if query.is_empty() {
            return Err(LookupError::NotFound(format!("{path} not found")));
        }
        let page: usize = query
            .split_once("continue=")
            .map_or(0, |it| it.1.parse().unwrap());
        let next = (page + 1 < listed.len()).then(|| (page + 1).to_string());
        Ok(json!({"metadata": {"continue": next}, "items": Vec::from_iter(listed.get(page))}))
    }
}

fn rule(fields: &str) -> Value {
    policy(&format!("{{{MATCH}, {fields}}}"))
}

/// Runs a policy even if it would be refused when written, as one found stored is.
fn fire_in(store: &Store, document: &Value, request: &Request) -> Vec<RuleResult> {
    let set = PolicySet::new([policy::compile(document, &Options::default())]);
    assert!(set.select(request.target()).is_empty());
    background(&set.select_background(request.target()), request, store)
}

fn fire(document: &Value, trigger: &str) -> Vec<RuleResult> {
    fire_in(&Store::default(), document, &create("Thing", trigger))
}

fn downstreams(result: &RuleResult) -> Vec<&Downstream> {
    let each = result.effects.iter().map(|effect| match effect {
        Effect::Generate(downstream) => downstream,
        _ => panic!("not a downstream"),
    });
    each.collect()
}

/// Each result's status, with the objects that it is about.
fn summary(results: &[RuleResult]) -> String {
    let line = |result: &RuleResult| {
        let objects = match &result.target {
            Some(target) => vec![target.path()],
            None => (downstreams(result).iter())
                .map(|it| ObjectReference::to(&it.object).path())
                .collect(),
        };
        [vec![result.status.as_str().to_owned()], objects]
            .concat()
            .join(" ")
    };
    Vec::from_iter(results.iter().map(line)).join(", ")
}

#[test]
fn the_rule_names_its_downstream_whatever_its_data_says() {
    let generate = "generate: {apiVersion: v1, kind: ConfigMap, name: 'for-{{ request.object.k }}', namespace: team,
      data: {kind: Secret, metadata: {name: z, namespace: z, labels: {generate.kyverno.io/rule-name: z}}, data: {k: '{{ request.object.k }}'}}}";
    let found = fire(&rule(generate), "{k: a}");
    let expected =
        "{apiVersion: v1, kind: ConfigMap, metadata: {name: for-a, namespace: team}, data: {k: a}}";
    assert_eq!(downstreams(&found[0])[0].object, parse(expected));
    assert_eq!(
        found[0].properties["generated-resources"],
        "/v1, Kind=ConfigMap Name=for-a Namespace=team"
    );
    let found = fire(
        &rule("generate: {kind: Toy, name: a, namespace: team}"),
        "{}",
    );
    let bare = downstreams(&found[0])[0];
    assert!(bare.is_bare && bare.object["apiVersion"] == "up.io/v2");
}

#[test]
fn a_clone_leaves_behind_what_belongs_to_its_source() {
    let clone = |namespace| {
        let generate = format!(
            "generate: {{apiVersion: v1, kind: Secret, name: copy, namespace: {namespace}, clone: {{namespace: home, name: pull}}}}"
        );
        fire(&rule(&generate), "{}").remove(0)
    };
    let result = clone("team");
    let expected = "{apiVersion: v1, kind: Secret, data: {key: hunter2},
      metadata: {namespace: team, name: copy, finalizers: [f], labels: {a: b}, annotations: {a: b}}}";
    let made = downstreams(&result)[0];
    assert_eq!(made.object, parse(expected));
    let source = ObjectReference::new("v1", "Secret", "home", "pull").with_uid("u1");
    assert_eq!(made.source, Some(source));
    assert!(downstreams(&clone("home"))[0].object["metadata"]["ownerReferences"].is_array());
}

#[test]
fn what_generate_rules_yield() {
    let list = "cloneList: {namespace: team, kinds: [v1/ConfigMap, Secret]}";
    let each = "apiVersion: v1, kind: ConfigMap, namespace: z";
    for (generate, expected) in [
        (format!("{each}, name: a, clone: {{namespace: team, name: gone}}"), "error"),
        ("apiVersion: v1, kind: ConfigMap, namespace: team, name: one, clone: {namespace: team, name: one}".into(), "pass"),
        ("apiVersion: v1, kind: ConfigMap, name: a".into(), "error"),
        ("apiVersion: v1, kind: Node, name: a, namespace: z".into(), "pass a"),
        ("apiVersion: v1, kind: Nothing, name: a".into(), "error"),
        (format!("{each}, name: '{{{{ request.object.path }}}}'"), "error"),
        (format!("{each}, name: '{{{{ request.object.none }}}}'"), "error"),
        (format!("namespace: z, {list}"), "pass z/one z/two"),
        (format!("namespace: team, {list}"), "pass"),
        (
            format!("foreach: [{{list: request.object.names, {each}, name: '{{{{ element }}}}', clone: {{namespace: team, name: '{{{{ element }}}}'}}}}]"),
            "error z/one z/two",
        ),
        (
            format!("foreach: [{{list: request.object.names, {each}, name: '{{{{ own }}}}',
              context: [{{name: own, variable: {{jmesPath: element}}}}],
              preconditions: [{{key: '{{{{ own }}}}', operator: NotEquals, value: gone}}]}}]"),
            "pass z/one z/two",
        ),
    ] {
        let trigger = "{path: ../b, none: null, names: [one, gone, two, two]}";
        let found = fire(&rule(&format!("generate: {{{generate}}}")), trigger);
        assert_eq!(summary(&found), expected, "{generate}: {}", found[0].message);
    }
}

#[test]
fn each_target_has_a_result_and_a_trigger_cannot_widen_them() {
    let unless_two = "context: [{name: a, variable: {jmesPath: target.data.a}}], preconditions: [{key: '{{ a }}', operator: NotEquals, value: '2'}]";
    for (target, expected) in [
        (
            "kind: ConfigMap",
            "pass team/one, pass team/two, pass home/one",
        ),
        (
            "kind: ConfigMap, apiVersion: '*', name: one",
            "pass team/one, pass home/one",
        ),
        ("kind: ConfigMap, namespace: 'h*'", "pass home/one"),
        (
            "kind: ConfigMap, name: '{{ request.object.start }}*'",
            "pass team/two",
        ),
        ("kind: ConfigMap, name: 'z*'", ""),
        ("kind: ConfigMap, namespace: team, name: gone", "error"),
        ("kind: ConfigMap, name: '{{ request.object.star }}'", ""),
        (
            "kind: ConfigMap, namespace: '{{ request.object.empty }}'",
            "error",
        ),
        (
            "kind: ConfigMap, selector: {matchLabels: {a: '{{ request.object.terms }}'}}",
            "error",
        ),
        (
            "kind: Node, namespace: team, name: big}, {kind: Node",
            "pass big",
        ),
        (
            &format!("kind: ConfigMap, namespace: team, {unless_two}"),
            "pass team/one, skip team/two",
        ),
    ] {
        let document = rule(&format!("mutate: {{targets: [{{{target}}}], {LABEL}}}"));
        let found = fire(
            &document,
            "{start: t, star: '*', empty: '', terms: 'b,c!=d'}",
        );
        assert_eq!(summary(&found), expected, "{target}");
    }
}

#[test]
fn a_patch_sees_its_target_and_the_trigger() {
    let store = Store::default();
    let targets = "targets: [{apiVersion: v1, kind: ConfigMap/status, namespace: home,
      selector: {matchLabels: {a: b}, matchExpressions: [{key: c, operator: NotIn, values: [d, e]}]}}]";
    let patches = "foreach: [{list: '[`1`]', patchStrategicMerge: {data: {a: '{{ @ }}0'}}},
      {list: '[`1`]', patchStrategicMerge: {data: {b: '{{ request.object.b }}'}}}]";
    let document = rule(&format!("mutate: {{{targets}, {patches}}}"));
    let found = fire_in(&store, &document, &delete("Thing", "{b: gone}"));
    let [
        Effect::Patch {
            stored,
            patched,
            subresource,
        },
    ] = &*found[0].effects
    else {
        panic!("{}", found[0].message);
    };
    assert_eq!(
        (&stored["data"], &**subresource),
        (&parse("{a: '3'}"), "status")
    );
    assert_eq!(patched["data"], parse("{a: '30', b: gone}"));
    assert_eq!(
        &*found[0].message,
        "mutated ConfigMap/one in namespace home"
    );
    assert_eq!(
        found[0].properties["patched-target"],
        "/v1, Kind=ConfigMap Name=one Namespace=home"
    );
    let query = "limit=500&labelSelector=a%3Db%2Cc+notin+%28d%2Ce%29";
    assert_eq!(
        *store.0.borrow(),
        [format!("/api/v1/namespaces/home/configmaps?{query}")]
    );

    let scale = rule(&format!(
        "mutate: {{targets: [{{kind: Node/scale, name: big}}], {LABEL}}}"
    ));
    assert!(matches!(&*fire(&scale, "{}")[0].effects,
        [Effect::Patch { stored, patched, .. }] if stored["kind"] == "Node" && patched["kind"] == "Scale"));
    let moved = "mutate: {targets: [{kind: Node}], patchStrategicMerge: {metadata: {name: other}}}";
    assert_eq!(summary(&fire(&rule(moved), "{}")), "error big");
}

#[test]
fn a_namespaced_policy_reads_and_writes_only_at_home() {
    let config_map = "apiVersion: v1, kind: ConfigMap, name: a";
    for (fields, expected) in [
        (
            format!("generate: {{{config_map}, namespace: team}}"),
            "pass team/a",
        ),
        (
            format!("generate: {{{config_map}, namespace: '{{{{ request.object.to }}}}'}}"),
            "error",
        ),
        (
            format!(
                "generate: {{{config_map}, namespace: team, clone: {{namespace: home, name: one}}}}"
            ),
            "error",
        ),
        (
            "generate: {namespace: team, cloneList: {namespace: home, kinds: [v1/Secret]}}".into(),
            "error",
        ),
        (
            "generate: {apiVersion: v1, kind: Node, name: a, namespace: team}".into(),
            "error",
        ),
        (
            format!("mutate: {{targets: [{{kind: ConfigMap, name: one}}], {LABEL}}}"),
            "pass team/one",
        ),
        (
            format!("mutate: {{targets: [{{kind: ConfigMap, namespace: '*'}}], {LABEL}}}"),
            "pass team/one, pass team/two",
        ),
        (
            format!("mutate: {{targets: [{{kind: ConfigMap, namespace: home}}], {LABEL}}}"),
            "error",
        ),
        (
            format!("mutate: {{targets: [{{kind: Node}}], {LABEL}}}"),
            "error",
        ),
    ] {
        let (store, document) = (Store::default(), namespaced(rule(&fields), "team"));
        let found = fire_in(&store, &document, &create("Thing", "{to: home}"));
        assert_eq!(summary(&found), expected, "{fields}");
        let paths = store.0.borrow();
        assert!(
            paths
                .iter()
                .all(|it| it.starts_with("/api/v1/namespaces/team/")),
            "{paths:?}"
        );
    }
}

#[test]
fn a_pass_has_no_operation() {
    let generate =
        "generate: {apiVersion: v1, kind: Node, name: \"{{ request.operation || 'none' }}\"}";
    let pass = create("Thing", "{}").as_pass();
    assert_eq!(
        summary(&fire_in(&Store::default(), &rule(generate), &pass)),
        "pass none"
    );
    let listing = policy(&format!(
        "{{match: {{any: [{{resources: {{kinds: [Thing], operations: [CREATE]}}}}]}}, {generate}}}"
    ));
    assert_eq!(summary(&fire_in(&Store::default(), &listing, &pass)), "");
    assert_eq!(summary(&fire(&listing, "{}")), "pass CREATE");
}

#[test]
fn no_result_quotes_a_secret_that_is_a_target() {
    let target = target(Operation::Create, "Thing", "team");
    for (patch, status) in [
        (
            "patchStrategicMerge: {data: {b: '{{ add(target.data.key, `1`) }}'}}",
            Status::Error,
        ),
        (
            "patchesJson6902: '[{op: remove, path: \"/{{ target.data.key }}/a\"}, {op: test, path: /data/key, value: a}]'",
            Status::Error,
        ),
        (
            "patchStrategicMerge: {data: {b: '{{ target.data.key }}'}}",
            Status::Pass,
        ),
    ] {
        let found = fire(
            &rule(&format!("mutate: {{targets: [{{kind: Secret}}], {patch}}}")),
            "{}",
        );
        assert_eq!((found[0].status, found[0].saw_credential), (status, true));
        assert!(
            !found[0].message.contains("hunter2"),
            "{}",
            found[0].message
        );
        let published = publishable(&found[0], &target);
        assert_eq!(
            published.properties.contains_key("patched-target"),
            status == Status::Pass
        );
    }
}

#[test]
fn a_rule_that_cannot_run_gives_an_error_that_never_blocks() {
    for fields in [
        "generate: {kind: ConfigMap}",
        "mutate: {targets: [{kind: Secret}]}",
    ] {
        let found = fire(&rule(fields), "{}");
        assert_eq!((found[0].status, found[0].blocks), (Status::Error, false));
    }
}
