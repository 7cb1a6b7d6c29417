use super::*;

fn compiled(spec: &str, rule: &str) -> Compiled {
    compile(&document(spec, rule), &Options::default())
}

/// Each line is `rule ; the field after spec.rules[0] ; part of the message`.
pub(super) fn assert_table(table: &str, of: fn(&Compiled) -> &[Diagnostic]) {
    for line in table.trim().lines() {
        let [rule, field, text] = *line.split(" ; ").map(str::trim).collect::<Vec<_>>() else {
            panic!("{line}");
        };
        let compiled = compiled("{}", rule);
        let is_expected = |found: &Diagnostic| {
            found.field == format!("spec.rules[0]{}", field.trim_end_matches('.'))
                && found.message.contains(text)
        };
        assert!(
            matches!(of(&compiled), [only] if is_expected(only)),
            "{line}: {:#?}",
            lines(of(&compiled))
        );
    }
}

#[test]
fn every_problem_is_reported_once_with_its_place_and_a_fix() {
    let rule = "{precondition: [], validate: {failureAction: Enforced, pattern: {a: '{{ reqest.name }}'}}}";
    assert_eq!(
        lines(compiled("{backgroud: false}", rule).problems()),
        [
            "unknown field `backgroud`; did you mean `background`? (ClusterPolicy p, at spec.backgroud)",
            "unknown field `precondition`; did you mean `preconditions`? (ClusterPolicy p, rule r, at spec.rules[0].precondition)",
            "unknown value `Enforced`; did you mean `Enforce`? (ClusterPolicy p, rule r, at spec.rules[0].validate.failureAction)",
            "unknown variable `reqest`; did you mean `request`? (ClusterPolicy p, rule r, at spec.rules[0].validate.pattern.a)",
        ]
    );
}

#[test]
fn problems_in_a_rule() {
    let table = "
        match: {resources: {kinds: Pod}} ; .match.resources.kinds ; expected a list, found a string
        match: {resources: {kinds: [a/b/c/d/e]}} ; .match.resources.kinds[0] ; is not a kind
        match: {resources: {kinds: [Pod], names: ['{{ x }}']}} ; .match ; variables are not allowed
        match: {resources: {kinds: [Pod], operations: [create]}} ; .match.resources.operations[0] ; did you mean `CREATE`?
        match: {resources: {kinds: [Pod], name: a, names: [b]}} ; .match.resources ; both name and names
        match: {any: [{resources: {kinds: [Pod]}}], all: [{resources: {kinds: [Pod]}}]} ; .match ; any and all together
        match: {resources: {names: [a]}} ; .match ; no kind is named
        match: {resources: {kinds: [Pod/exec]}} ; .match ; set spec.background to false
        match: {resources: {kinds: ['*']}} ; .match ; wildcard policy not allowed in background mode
        match: {resources: {kinds: [Pod]}, clusterRoles: [admin]} ; .match.clusterRoles ; set spec.background to false
        exclude: {any: [{resources: {kinds: [Pod]}}]} ; .exclude ; empty set
        exclude: {roles: [admin]} ; .exclude.roles ; `<namespace>:admin`
        exclude: {subjects: [{kind: ServiceAccount, name: a}]} ; .exclude.subjects[0].namespace ; is required
        exclude: {resources: {selector: {matchLabels: {a: true}}}} ; .exclude.resources.selector.matchLabels.a ; put it in quotes
        exclude: {resources: {selector: {matchExpressions: [{key: a, operator: In}]}}} ; .exclude.resources.selector.matchExpressions[0].values ; need `values`
        preconditions: [{key: a, operator: Equalz}] ; .preconditions[0].operator ; did you mean `Equals`?
        preconditions: {all: [{key: '{{ no_such(a) }}', operator: Equals}]} ; .preconditions.all[0].key ; no_such
        preconditions: [{key: '{{ request.userInfo }}', operator: Equals}] ; .preconditions[0].key ; variable {{ request.userInfo }} is not allowed
        preconditions: [{key: '{{ element.a }}', operator: Equals}] ; .preconditions[0].key ; only inside foreach
        context: [{name: request, variable: {value: 1}}] ; .context[0].name ; built-in variable
        context: [{name: a}] ; .context[0] ; exactly one of
        context: [{name: a, apiCall: {method: GET}}] ; .context[0].apiCall ; `urlPath` and `service`
        context: [{name: a, imageRegistry: {reference: b, imageRegistryCredentials: {providers: [amazon]}}}] ; .context[0].imageRegistry.imageRegistryCredentials.providers[0] ; credential helper `amazon`
        validate: {cel: {expressions: [{expression: b}]}} ; .validate.cel.expressions[0].expression ; line 1, column 1
        validate: {manifests: {annotationDomain: a}} ; .validate.manifests ; no signer
        validate: {message: m} ; .validate ; nothing is checked
        validate: {} ; . ; no operation
        validate: {pattern: {^(a): b}} ; .validate.pattern.^(a) ; expected a list
        validate: {podSecurity: {level: strict}} ; .validate.podSecurity.level ; restricted
        validate: {foreach: [{list: 'a[', deny: {}}]} ; .validate.foreach[0].list ; invalid expression
        {validate: {deny: {}}, mutate: {patchStrategicMerge: {a: 1}}} ; . ; two rules
        mutate: {patchStrategicMerge: {a: $(HOME)}} ; .mutate.patchStrategicMerge.a ; write `\\$(HOME)`
        mutate: {patchesJson6902: [{op: add}]} ; .mutate.patchesJson6902 ; `patchesJson6902: |-`
        mutate: {patchesJson6902: '[{op: ad, path: /a}]'} ; .mutate.patchesJson6902[0].op ; did you mean `add`?
        mutate: {patchesJson6902: '[{op: add, path: /a}]'} ; .mutate.patchesJson6902[0].value ; is required
        mutate: {patchesJson6902: '[{op: remove, path: a}]'} ; .mutate.patchesJson6902[0].path ; did you mean `/a`?
        mutate: {patchesJson6902: '[{op: remove, path: /{{request.name}} }]'} ; .mutate.patchesJson6902[0].path ; only inside foreach";
    assert_table(table, Compiled::problems);
}

#[test]
fn warnings_about_what_does_nothing() {
    let table = "
        preconditions: [{key: a, operator: NotIn, value: [b]}] ; .preconditions[0].operator ; Operator NotIn has been deprecated
        preconditions: [{key: '{{ to_string(nope) }}', operator: Equals}] ; .preconditions[0].key ; unknown variable `nope`
        validate: {pattern: {metadata: {labels: {a: true}}}} ; .validate.pattern.metadata.labels.a ; checks nothing
        validate: {pattern: {a: [1, 2]}} ; .validate.pattern.a ; only the first entry
        match: {resources: {kinds: [Pod], name: 'a | b'}} ; .match.resources ; `|` is plain text";
    assert_table(table, |compiled| {
        assert_eq!(compiled.problems(), []);
        compiled.warnings()
    });
}

#[test]
fn problems_that_span_fields() {
    let twin = "{name: a, match: {resources: {kinds: [Pod]}}, validate: {deny: {}}}";
    let wildcard = "match: {resources: {kinds: ['*']}}";
    for (spec, rule, text) in [
        (
            format!("{{rules: [{twin}, {twin}]}}"),
            "{}".to_owned(),
            "duplicate rule name",
        ),
        (
            "{}".into(),
            format!("name: {}", "a".repeat(64)),
            "no more than 63",
        ),
        (
            "{webhookTimeoutSeconds: 31}".into(),
            "{}".into(),
            "between 1 and 30",
        ),
        (
            "{admission: false, background: false}".into(),
            "{}".into(),
            "never runs",
        ),
        (
            "{admission: false}".into(),
            "mutate: {patchStrategicMerge: {a: 1}}".into(),
            "only at admission",
        ),
        (
            "{background: false}".into(),
            "match: {resources: {kinds: ['*', Pod]}}".into(),
            "more than one kind",
        ),
        (
            "{background: false}".into(),
            format!("{wildcard}\nvalidate: {{pattern: {{spec: 1}}}}"),
            "metadata field",
        ),
    ] {
        let found = lines(compiled(&spec, &rule).problems());
        assert!(
            found.len() == 1 && found[0].contains(text),
            "{text}: {found:?}"
        );
    }
    let mut namespaced = document("{}", "match: {resources: {kinds: [Node], namespaces: [a]}}");
    namespaced["kind"] = "Policy".into();
    assert_eq!(
        compile(&namespaced, &Options::default()).problems().len(),
        2
    );
}

#[test]
fn empty_fields_that_tools_and_the_api_server_add_are_accepted() {
    let rule = "
exclude: {resources: {}}
generate: {clone: {}, cloneList: {}}
validate: {allowExistingViolations: true}
skipBackgroundRequests: true
mutate: {patchStrategicMerge: {metadata: {labels: {gone: null}}}}";
    let compiled = compiled(
        "{validationFailureAction: Audit, schemaValidation: false}",
        rule,
    );
    assert_eq!(
        (compiled.problems(), compiled.warnings()),
        (&[][..], &[][..])
    );
}

#[test]
fn a_policy_cannot_multiply_itself_without_limit() {
    let pattern = json!({"a": "x".repeat(100_000), "b": "$(/a)".repeat(200)});
    let compiled = compiled("{}", &json!({"validate": {"pattern": pattern}}).to_string());
    assert!(compiled.problems()[0].message.contains("limit of 1 MiB"));
    assert_eq!(compiled.problems().len(), 100);
}

#[test]
fn likely_mistakes_get_a_warning() {
    let table = "
        validate: {pattern: {'x(a)': b}} ; .validate.pattern.x(a) ; read as a plain key
        validate: {anyPattern: [{'=(a': b}]} ; .validate.anyPattern[0].=(a ; read as a plain key
        mutate: {patchStrategicMerge: {'=(a)': b}} ; .mutate.patchStrategicMerge.=(a) ; (k), <(k) and +(k)
        preconditions: [{key: '{{ request.name }', operator: Equals}] ; .preconditions[0].key ; do not balance
        match: {resources: {kinds: [pods]}} ; .match.resources.kinds[0] ; starts with a capital";
    assert_table(table, Compiled::warnings);
    let sound =
        r"mutate: {patchStrategicMerge: {'+(a)': '\{{ b', '{{ to_upper(request.name) }}': c}}";
    assert_eq!(compiled("{}", sound).warnings(), []);
    let mut misspelt = document("{}", "{}");
    misspelt["metadata"]["anotations"] = json!({});
    let found = lines(compile(&misspelt, &Options::default()).warnings());
    assert!(
        matches!(&found[..], [only] if only.contains("did you mean `annotations`?")),
        "{found:?}"
    );
}
