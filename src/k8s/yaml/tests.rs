use serde_json::{Value, json};

use super::*;

#[test]
fn scalars_are_those_of_kubernetes() {
    for (text, expected) in [
        ("yes", json!(true)),
        ("Off", json!(false)),
        ("n", json!(false)),
        ("yEs", json!("yEs")),
        ("'yes'", json!("yes")),
        ("~", json!(null)),
        ("", json!(null)),
        ("0644", json!(420)),
        ("0o17", json!(15)),
        ("089", json!(89)),
        ("-0x1F", json!(-31)),
        ("1_000", json!(1000)),
        ("1.0", json!(1)),
        ("1e3", json!(1000)),
        (".5", json!(0.5)),
        ("._5", json!("._5")),
        ("1e999", json!("1e999")),
        ("-inf", json!("-inf")),
        ("1.2.3", json!("1.2.3")),
        ("12:30", json!("12:30")),
        ("2024-01-02", json!("2024-01-02")),
        ("18446744073709551615", json!(u64::MAX)),
        ("!!str 12", json!("12")),
        ("!!str", json!("")),
        ("!!int '12'", json!(12)),
        ("!!binary aGk=", json!("hi")),
        ("|\n  end", json!("end")),
    ] {
        assert_eq!(
            parse(&format!("a: {text}")),
            Ok(json!({"a": expected})),
            "{text}"
        );
    }
    assert_eq!(parse("{on: 1, 0x10: 2}"), Ok(json!({"true": 1, "16": 2})));
}

#[test]
fn merges_apply_in_written_order() {
    let text = "a: &a {p: 1, q: 1}\nb: &b {q: 2, r: 2}\nc: {p: 0, <<: [*a, *b], r: 3, '<<': 4}";
    assert_eq!(
        parse(text).unwrap()["c"],
        json!({"p": 1, "q": 1, "r": 3, "<<": 4})
    );
}

#[test]
fn documents_carry_their_first_line() {
    let text = "# head\n---\n---\n# Source: chart\na: 1\n...\n---\n\nb: 2\r\n---\n";
    assert_eq!(
        parse_all(text),
        Ok(vec![(5, json!({"a": 1})), (9, json!({"b": 2}))])
    );
}

#[test]
fn files_may_have_what_only_kubectl_accepts() {
    let text = "a: [é, -, {b: -}]#c\nd: \"\\\\' \\'\"\ne: |\n  end";
    let expected = json!({"a": ["é", "-", {"b": "-"}], "d": "\\' '", "e": "end\n"});
    assert_eq!(parse_all(text), Ok(vec![(1, expected)]));
    assert!(parse_all(r#"{a: "\q", b: "\'"}"#).is_err());
}

#[test]
fn errors_give_the_place_and_never_the_text() {
    for (text, line, cause) in [
        ("a: 1\nb: @hunter2", 2, "quote the value"),
        ("a: 1\nb: *hunter2", 2, "anchor"),
        ("a: 1\nb: !!int hunter2", 2, "!!int"),
        ("a: 1\nb: {{ hunter2 }}", 2, "starts with {{"),
        ("a: .inf", 1, "infinity"),
        ("a: &hunter2 [*hunter2]", 1, "its own anchor"),
        ("<<: hunter2", 1, "needs a map"),
    ] {
        let error = parse(text).unwrap_err();
        assert_eq!(error.line, line, "{error}");
        assert!(error.cause.contains(cause), "{error}");
        assert!(
            !error.cause.contains("hunter2") && !error.cause.contains('@'),
            "{error}"
        );
    }
}

#[test]
fn depth_and_aliases_are_bounded() {
    let nested = |inner: &str, depth| "[".repeat(depth) + inner + &"]".repeat(depth);
    assert!(parse(&nested("1", 100)).is_ok());
    assert!(parse(&nested("1", 100_000)).is_err());
    let stacked = format!("a: &a {}\nb: {}", nested("1", 100), nested("*a", 100));
    assert!(parse(&stacked).unwrap_err().cause.contains("128 levels"));
    let doubling: String = (1..40)
        .map(|n| format!("a{n}: &a{n} [*a{0}, *a{0}]\n", n - 1))
        .collect();
    let error = parse(&format!("a0: &a0 {}\n{doubling}", "x".repeat(1000))).unwrap_err();
    assert!(error.cause.contains("32 MiB"), "{error}");
}

#[test]
fn writes_in_kubectls_layout() {
    let value =
        json!({"a": [{"b": "x: y", "c": []}, ["no"]], "d": {"e": "one\ntwo\n", "f": "0644"}});
    let expected =
        "a:\n- b: 'x: y'\n  c: []\n- - \"no\"\nd:\n  e: |\n    one\n    two\n  f: \"0644\"\n";
    assert_eq!(to_string(&value), expected);
}

#[test]
fn what_is_written_reads_back_the_same() {
    let pieces = [
        " ", "\n", "\t", "\r", "-", "?", ":", "#", "'", "\"", "\\", "a", "y", "0", "1", ".", "e",
        "_", "~", "<<", "---", "{", "]", ",", "*", "|", "é", "\u{85}", "\u{a0}", "\u{2028}",
        "\u{feff}", "\0",
    ];
    let mut random = fastrand::Rng::with_seed(2);
    let mut texts: Vec<String> = (0..3000)
        .map(|_| {
            (0..random.usize(..5))
                .map(|_| pieces[random.usize(..pieces.len())])
                .collect()
        })
        .collect();
    texts.push("k".repeat(2000));
    for text in texts {
        for value in [
            json!({&text: [&text, {&text: &text}], "z": &text}),
            Value::from(text),
        ] {
            let written = to_string(&value);
            assert_eq!(parse(&written), Ok(value), "{written}");
        }
    }
}

#[test]
fn json_for_a_yaml_reader_escapes_what_it_would_fold() {
    let value = json!({"é": "a\u{85}b \u{2028} c\u{feff}"});
    assert_eq!(as_json(&value), r#"{"é":"a\u0085b \u2028 c\ufeff"}"#);
}
