use std::cell::RefCell;
use std::thread;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;

use super::*;
use crate::expr::Budget;

/// Answers each lookup with a description of the call.
struct Echo {
    object: Value,
    request: Value,
    reviews: RefCell<Vec<Value>>,
    kept: typed_arena::Arena<Value>,
}

impl Default for Echo {
    fn default() -> Self {
        Self {
            object: json!({
                "metadata": {"name": "sample", "finalizers": ["x.io/y"]},
                "data": {"a": "1", "b": "two"},
                "numbers": [3, 1.5, u64::MAX],
            }),
            request: json!({
                "operation": "CREATE", "kind": {"kind": "ConfigMap"}, "namespace": "team",
                "name": "sample", "resource": {"group": "", "resource": "configmaps"},
                "userInfo": {"username": "ada", "groups": ["staff"]},
            }),
            reviews: RefCell::default(),
            kept: typed_arena::Arena::new(),
        }
    }
}

impl Host for Echo {
    fn global(&self, name: Global) -> Result<&Value, EvalError> {
        Ok(match name {
            Global::Object => &self.object,
            Global::Request => &self.request,
            _ => &Value::Null,
        })
    }

    fn keep(&self, value: Value) -> &Value {
        self.kept.alloc(value)
    }

    fn resource(&self, call: &ResourceCall<'_>) -> Result<Value, EvalError> {
        Ok(json!([
            call.api_version,
            call.resource,
            call.namespace,
            call.name,
            call.labels,
            call.body
        ]))
    }

    fn http(&self, call: ServiceCall) -> Result<Value, EvalError> {
        Ok(json!([call.url, call.ca_bundle, call.headers, call.body]))
    }

    fn global_context(&self, name: &str, projection: &str) -> Result<&Value, EvalError> {
        Ok(self.keep(json!([name, projection])))
    }

    fn authorize(&self, spec: &Value) -> Result<Value, EvalError> {
        self.reviews.borrow_mut().push(spec.clone());
        Ok(json!({"allowed": spec["user"] == "ada", "reason": "because"}))
    }
}

fn run(environment: &Environment, source: &str) -> Result<Value, EvalError> {
    let compiled = environment.compile(source, Type::Dyn);
    let expression = compiled.unwrap_or_else(|error| panic!("{source}: {error}"));
    Evaluator::new(environment, &Echo::default(), &Budget::default()).json(&expression)
}

fn kyverno(source: &str) -> Result<Value, EvalError> {
    run(&Environment::new(Dialect::Kyverno), source)
}

fn refusal(dialect: Dialect, source: &str) -> String {
    let compiled = Environment::new(dialect).compile(source, Type::Bool);
    compiled.unwrap_err().to_string()
}

/// An end-to-end test puts the same table to the API server.
#[test]
fn gives_the_api_servers_answers() {
    let environment = Environment::new(Dialect::Kubernetes);
    let lines = include_str!("shared_cases.txt").lines();
    let mut wrong = Vec::new();
    for line in lines.filter(|line| !line.is_empty() && !line.starts_with('#')) {
        let (expected, source) = (line.split_once(": "))
            .filter(|(prefix, _)| ["error", "invalid"].contains(prefix))
            .unwrap_or(("true", line));
        let (host, budget) = (Echo::default(), Budget::default());
        let found = match environment.compile(source, Type::Bool) {
            Err(error) => format!("invalid: {error}"),
            Ok(expression) => match Evaluator::new(&environment, &host, &budget).holds(&expression)
            {
                Err(error) => format!("error: {error}"),
                Ok(value) => value.to_string(),
            },
        };
        if !found.starts_with(expected) {
            wrong.push(format!("{line}\n    gave {found}"));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn kyvernos_libraries() {
    let digest = format!("sha256:{}", "a".repeat(64));
    let pinned = format!(
        "[image('r.io:5000/a/b:1@{digest}')].map(i, [i.registry(), i.repository(), i.identifier(), i.containsDigest()])[0]"
    );
    for (source, expected) in [
        (
            "object.numbers.map(n, type(n) == int)",
            json!([true, false, false]),
        ),
        ("cel.bind(x, 2, cel.bind(y, x * 3, [x, y]))", json!([2, 6])),
        (
            "[[1, 2, 3].slice(1, 3), [[1], [[2]]].flatten(), [[[1]]].flatten(2), [1, 2, 1].distinct()]",
            json!([[2, 3], [1, [2]], [1], [1, 2]]),
        ),
        (
            "[[1, 2].reverse(), [3, 1].sort(), ['bb', 'c'].sortBy(s, size(s)), lists.range(2)]",
            json!([[2, 1], [1, 3], ["c", "bb"], [0, 1]]),
        ),
        ("cel.bind(x, 1 / 0, 5)", json!(5)),
        ("cel.bind(x, 1, cel.bind(y, x, [9].map(x, y)))", json!([1])),
        (
            "[math.greatest(1, 2.5, 2u), math.least([3, 1]), math.least(4)]",
            json!([2.5, 1, 4]),
        ),
        (
            "[math.round(10.125, 2), math.round(12345.6, -2), math.round(-0.5)]",
            json!([10.13, 12300, -1]),
        ),
        (
            "[math.abs(-2), math.sign(-0.1), math.sqrt(9), math.bitShiftRight(-1, 63), math.bitShiftLeft(1, 200)]",
            json!([2, -1, 3, 1, 0]),
        ),
        (
            r"regex.replace('a1b2', '([a-z])(\\d)', '\\2\\1', 1)",
            json!("1ab2"),
        ),
        (
            r"[regex.extract('k=v', '=(.)').value(), regex.extractAll('1 2', '\\d')]",
            json!(["v", ["1", "2"]]),
        ),
        (
            "[base64.encode(b'a'), string(base64.decode('YQ'))]",
            json!(["YQ==", "a"]),
        ),
        (
            "json.unmarshal('{\"a\": [1]}').a[0] + yaml.parse('b: 2').b",
            json!(3),
        ),
        (
            "json.marshal({'b': [1, null], 'a': 'x'})",
            json!(r#"{"a":"x","b":[1,null]}"#),
        ),
        ("gzip.decompress(gzip.compress('héllo'))", json!("héllo")),
        (
            "[md5('a'), hash.sha1('a').substring(32), sha256('a').substring(56)]",
            json!(["0cc175b9c0f1b6a831c399e269772661", "377667b8", "afee48bb"]),
        ),
        (
            "random().matches('^[0-9a-z]{8}$') && random('x[0-9]').matches('^x\\\\d$')",
            json!(true),
        ),
        (
            "time.truncate(timestamp('2025-01-02T03:45:27Z'), duration('1h'))",
            json!("2025-01-02T03:00:00Z"),
        ),
        (
            "time.toCron(timestamp('2025-01-02T15:05:00Z'))",
            json!("5 15 2 1 4"),
        ),
        (
            "time.now() > timestamp('2025-01-01T00:00:00Z')",
            json!(true),
        ),
        (
            "listObjToMap([{'k': 'x'}], [{'v': 1}], 'k', 'v')",
            json!({"x": 1}),
        ),
        (
            "parseServiceAccount('system:serviceaccount:a:b')",
            json!({"Namespace": "a", "Name": "b"}),
        ),
        (
            "user.parseServiceAccount('system:notanaccount00:a:b').Name",
            json!(""),
        ),
        (
            "[image('nginx')].map(i, [i.registry(), i.repository(), i.tag(), i.digest()])[0]",
            json!(["index.docker.io", "library/nginx", "latest", ""]),
        ),
        (&pinned, json!(["r.io:5000", "a/b", digest, true])),
        (
            "[isImage('a:b'), isImage('A b'), ['x'].all(image, image.startsWith('x'))]",
            json!([true, false, true]),
        ),
        (
            "Object{spec: Object.spec{a: object.data.a, ?b: object.?b}}",
            json!({"spec": {"a": "1"}}),
        ),
        (
            "JSONPatch{op: 'remove', path: '/' + jsonpatch.escapeKey('a/~')}",
            json!({"op": "remove", "path": "/a~1~0"}),
        ),
        (
            "resource.get('v1', 'pods', 'n', 'p')",
            json!(["v1", "pods", "n", "p", [], null]),
        ),
        (
            "resource.List('v1', 'pods', '', {'a': 'b'})",
            json!(["v1", "pods", "", null, [["a", "b"]], null]),
        ),
        (
            "resource.Post('g/v', 'rs', {'a': 1})",
            json!(["g/v", "rs", null, null, [], {"a": 1}]),
        ),
        (
            "http.Get('u', {'h': 'v'})",
            json!(["u", null, [["h", "v"]], null]),
        ),
        (
            "http.Client('ca').Post('u', [1], {'h': 'v'})",
            json!(["u", "ca", [["h", "v"]], [1]]),
        ),
        (
            "globalContext.Get('entry', 'part')",
            json!(["entry", "part"]),
        ),
    ] {
        assert_eq!(kyverno(source), Ok(expected), "{source}");
    }
}

#[test]
fn the_authorizer_asks_about_the_caller_or_a_service_account() {
    let environment = Environment::new(Dialect::Kubernetes);
    let source = "[authorizer.requestResource.subresource('status').check('get').allowed(),
        authorizer.serviceAccount('n', 's').path('/healthz').check('get').allowed()]";
    let (expression, host) = (
        environment.compile(source, Type::List).unwrap(),
        Echo::default(),
    );
    let answers = Evaluator::new(&environment, &host, &Budget::default()).json(&expression);
    assert_eq!(answers, Ok(json!([true, false])));
    assert_eq!(
        host.reviews.take(),
        [
            json!({"user": "ada", "groups": ["staff"], "resourceAttributes": {
                "group": "", "resource": "configmaps", "subresource": "status",
                "namespace": "team", "name": "sample", "verb": "get"}}),
            json!({"user": "system:serviceaccount:n:s",
                "groups": ["system:serviceaccounts", "system:serviceaccounts:n"],
                "nonResourceAttributes": {"path": "/healthz", "verb": "get"}}),
        ]
    );
}

#[test]
fn variables_are_lazy_and_keep_their_first_value() {
    let mut environment = Environment::new(Dialect::Kyverno);
    for (name, source) in [
        ("broken", "1 / 0"),
        ("early", "object.data.a"),
        ("late", "object.data.a"),
    ] {
        environment.declare(name, source).unwrap();
    }
    let first = environment.compile("variables.early", Type::Dyn).unwrap();
    let second = "[variables.early, variables.?late.value(), has(variables.early)]";
    let second = environment.compile(second, Type::Dyn).unwrap();
    let (host, budget, changed) = (
        Echo::default(),
        Budget::default(),
        json!({"data": {"a": "2"}}),
    );
    let evaluator = Evaluator::new(&environment, &host, &budget);
    assert_eq!(evaluator.json(&first), Ok(json!("1")));
    evaluator.set_object(&changed);
    assert_eq!(evaluator.json(&second), Ok(json!(["1", "2", true])));
}

#[test]
fn a_refusal_gives_the_place_and_the_cause() {
    use Dialect::*;
    for (dialect, source, place, cause) in [
        (
            Kyverno,
            "'é' == 'é' &&\n  objekt.a",
            "line 2, column 3",
            "'objekt'; did you mean 'object'?",
        ),
        (
            Kyverno,
            "'é'.startWith('a')",
            "line 1, column 5",
            "did you mean 'startsWith'?",
        ),
        (Kyverno, "'é' == )", "line 1, column 8", "Syntax error"),
        (
            Kyverno,
            "object.a == 'b",
            "line 1, column 13",
            "the string is not closed",
        ),
        (
            Kyverno,
            "1 + 'a' == 2",
            "line 1, column 3",
            "no such overload: '+' applied to (int, string)",
        ),
        (
            Kyverno,
            "size(object)",
            "line 1",
            "expected type bool, found int",
        ),
        (
            Kyverno,
            "object.a.matches('[')",
            "line 1",
            "invalid regular expression",
        ),
        (
            Kyverno,
            "params.a",
            "line 1, column 1",
            "undeclared reference to 'params'",
        ),
        (
            Kyverno,
            "JSONPatch{opp: 'add'} == {}",
            "line 1",
            "undefined field 'opp'",
        ),
        (
            Kyverno,
            "getImageData('a').b",
            "line 1",
            "only in an ImageValidatingPolicy",
        ),
        (Kyverno, " ", "line 1", "empty"),
        (
            Kubernetes,
            "resource.Get('v1', 'a', 'b', 'c').d",
            "line 1",
            "only in a ValidatingPolicy",
        ),
        (
            KyvernoNamespaced,
            "http.Get('u').a",
            "line 1",
            "not available in a namespaced policy",
        ),
        (
            KyvernoNamespaced,
            "resource.Get('v1', 'a', 'other', 'c').d",
            "line 1",
            "no such overload",
        ),
    ] {
        let message = refusal(dialect, source);
        assert!(
            message.contains(place) && message.contains(cause),
            "{source}: {message}"
        );
    }
}

#[test]
fn oversized_source_is_refused() {
    for (source, cause) in [
        ("(".repeat(5000), "brackets nest deeper"),
        (
            format!("'{}'", "a".repeat(200_000)),
            "longer than the limit",
        ),
        ("1 + ".repeat(20_000), "tokens"),
        (format!("{}1 > 0", "1 + ".repeat(400)), "nested deeper"),
        (format!("object{}", ".a".repeat(400)), "nested deeper"),
        (
            format!("{}true", "true ? true : ".repeat(400)),
            "nested deeper",
        ),
    ] {
        let message = refusal(Dialect::Kyverno, &source);
        assert!(message.contains(cause), "{message}");
    }
    assert_eq!(
        kyverno(&format!("size('{0}') // {0}", "(".repeat(99))),
        Ok(json!(99))
    );
}

#[test]
fn the_deepest_expression_fits_a_small_stack() {
    let mut environment = Environment::new(Dialect::Kyverno);
    environment.declare("v", "0").unwrap();
    let step = format!("variables.v{}", " + 1".repeat(20));
    let levels = (0..100)
        .take_while(|_| environment.declare("v", &step).is_ok())
        .count();
    assert_eq!(levels, 8);
    let loops = format!("[1]{}", ".map(x, x)".repeat(95));
    let sum = format!("0{}", " + 1".repeat(195));
    let worker = thread::Builder::new().stack_size(1 << 20);
    let results = worker
        .spawn(move || (kyverno(&loops), kyverno(&sum)))
        .unwrap();
    assert_eq!(results.join().unwrap(), (Ok(json!([1])), Ok(json!(195))));
}

#[test]
fn runaways_meet_a_limit_that_nothing_absorbs() {
    let doubled =
        |seed: &str, step: &str| format!("[{seed}]{}", format!(".map(x, {step})").repeat(60));
    for source in [
        "cel.bind(l, lists.range(1000), l.all(a, l.all(b, l.all(c, true))))".to_owned(),
        "cel.bind(l, lists.range(1000), l.exists(a, l.exists(b, l.exists(c, object.none))))"
            .to_owned(),
        "size(lists.range(9223372036854775807)) > 0".to_owned(),
        "size(lists.range(100000).distinct()) > 0".to_owned(),
        "lists.range(1000).all(i, resource.Get('v1', 'a', 'b', 'c') != null)".to_owned(),
        format!("size({}) > 0", doubled("'ab'", "x + x")),
        format!("size({}) > 0", doubled("[1]", "x + x")),
        format!("size({}) > 0", doubled("'ab'", "x.replace('', x)")),
        format!("cel.bind(t, {}, t == t)", doubled("1", "[x, x]")),
        format!("json.marshal({}) != ''", doubled("1", "[x, x]")),
        format!("'%s'.format({}) != ''", doubled("1", "[x, x]")),
        format!("size({}.flatten(99)) > 0", doubled("[]", "[x, x]")),
        format!("size({}) > 0", doubled("1", "[[optional.of(x)]]")),
        "lists.range(30000).map(i, 'ab').join().matches('[ab]*a[ab]{900}c')".to_owned(),
    ] {
        let result = kyverno(&format!("{source} || true"));
        assert!(
            matches!(result, Err(EvalError::Limit(_))),
            "{source}: {result:?}"
        );
    }
}

#[test]
fn reads_move_into_a_template() {
    let keep = ["metadata", "namespace"];
    let moved = |source| move_into_template(source, &["spec", "template"], Some(&keep));
    assert_eq!(
        moved("'é object.spec' + object .spec.a == oldObject.metadata.name && has(object.spec)"),
        "'é object.spec' + object.spec.template .spec.a == oldObject.spec.template.metadata.name \
         && has(object.spec.template.spec)"
    );
    assert_eq!(
        moved("object.spec.list.all(object, object.spec.a)"),
        "object.spec.template.spec.list.all(object, object.spec.a)"
    );
    for same in [
        "object.metadata.namespace",
        "object.specs",
        "x.object.spec",
        "object.spec +",
    ] {
        assert_eq!(moved(same), same);
    }
}

#[test]
fn reads_are_listed_without_bound_names() {
    let reads = reads::reads("object.a.b.all(x, x.c == request.name) && {1: params[0]} == {}");
    let paths: Vec<_> = reads
        .unwrap()
        .iter()
        .map(|read| read.path.join("."))
        .collect();
    assert_eq!(paths, ["object.a.b", "request.name", "params"]);
}

/// Calls every function of a dialect on awkward values.
fn any_call() -> impl Strategy<Value = String> {
    let names =
        library::names(Dialect::Kyverno).filter(|name| name.starts_with(char::is_alphabetic));
    let value = prop::sample::select(vec![
        "''",
        "'é%.9'",
        "'-128:99'",
        "'/%é#'",
        "-1",
        "0",
        "9223372036854775807",
        "-9223372036854775808",
        "1u",
        "1e308",
        "(0.0 / 0.0)",
        "null",
        "[]",
        "[1, 'a']",
        "[[]]",
        "{}",
        "b'\\xff'",
        "object",
        "timestamp(253402100000)",
        "duration('-2562047h')",
        "quantity('9e99')",
        "cidr('::/0')",
    ]);
    let arguments = prop::collection::vec(value.prop_map(|value| format!("dyn({value})")), 1..4);
    (prop::sample::select(names.collect::<Vec<_>>()), arguments).prop_map(|(name, arguments)| {
        let global = library::overloads(name, Dialect::Kyverno).any(|function| !function.method);
        if global {
            format!("{name}({})", arguments.join(", "))
        } else {
            format!("{}.{name}({})", arguments[0], arguments[1..].join(", "))
        }
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1000, rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..ProptestConfig::default()
    })]

    /// The checker's idea of a result's type must be right, or it would refuse good expressions.
    #[test]
    fn a_call_ends_in_an_error_or_a_value_of_its_declared_type(call in any_call()) {
        let environment = Environment::new(Dialect::Kyverno);
        if let Ok(typed) = lower::lower(&environment, &call, Type::Dyn)
            && Type::named(typed.kind.name()).is_some()
            && let Ok(same) = kyverno(&format!("type({call}) == {}", typed.kind))
        {
            prop_assert_eq!(same, json!(true));
        }
    }
}
