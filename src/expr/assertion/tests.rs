use serde_json::json;

use super::Tree;
use crate::expr::Budget;
use crate::k8s::yaml;

const SUBJECT: &str = r"
a: {num: 2, (k): (v), none: null, a->b: 1}
list: [{x: 1, at: 0}, {x: 2, at: 1}]
map: {k: k, l: m}";

fn outcome(tree: &str) -> String {
    let tree = match Tree::parse(&yaml::parse(tree).unwrap(), &["given"]) {
        Ok(tree) => tree,
        Err(error) => return format!("refused {error}"),
    };
    let (subject, bound) = (yaml::parse(SUBJECT).unwrap(), json!({"given": {"k": "k"}}));
    match tree.mismatch(&subject, &bound, &Budget::default()) {
        Ok(None) => "holds".to_owned(),
        Ok(Some(it)) => format!("{} is {}, not {}", it.path, it.actual, it.expected),
        Err(error) => format!("error {error}"),
    }
}

/// Each line is `tree ; the start of its outcome`.
fn assert_table(table: &str) {
    for line in table.trim().lines() {
        let (tree, expected) = line.split_once(" ; ").unwrap();
        let found = outcome(tree.trim());
        assert!(found.starts_with(expected), "{line}\n{found}");
    }
}

#[test]
fn keys_project_and_leaves_compare() {
    assert_table(
        r#"
        {a: {num: 2.0, none: null}, (length(list)): 2, (absent.x): null} ; holds
        a: {num: '2'} ; .a.num is 2, not "2"
        map: {k: '*'} ; .map.k is "k", not "*"
        a: {absent: null} ; .a.absent is null, not a value
        a: {none: {}} ; .a.none is null, not a value
        a: {num: {x: 1}} ; .a.num.x is null, not a value
        a: {(num > `2`): true} ; .a.(num > `2`) is false, not true
        a: {(jp;num): (`2`)} ; holds
        list: [{x: 1}, {}] ; holds
        list: [{x: 1}, {x: 1}] ; .list[1].x is 2, not 1
        (list[].x): [1] ; .(list[].x) is [1,2], not a list of 1
        (wildcard('K*', upper(map.k))): true ; holds
        (length(a.num)): 1 ; error JMESPath function 'length'"#,
    );
}

#[test]
fn a_tilde_goes_through_a_list_or_a_map() {
    assert_table(
        r#"
        ~.list: {(x > `0`): true} ; holds
        ~.list: {x: 1} ; .list[1].x is 2, not 1
        ~.(list[?x > `5`]): false ; holds
        ~i.list: {at: ($i)} ; holds
        ~key.map: ($key) ; .map["l"] is "m", not ($key)
        ~.(absent): {} ; .(absent) is null, not a list or a map"#,
    );
}

#[test]
fn a_binding_reaches_descendants_only() {
    assert_table(
        r#"
        (a.num)->two: {"(add($two, $two))->two": {($two): 4}, ($two): 2} ; holds
        ~.list -> all: {(length($all)): 2, "($all[0].x)": 1} ; holds
        (@)->root: {~.list: {(x < $root.a.num): true}} ; .(@).list[1].(x < $root.a.num) is false
        map: ($given) ; holds
        a: ($given) ; .a is {
        ('$given'): $given ; holds
        {a->b: {}, ($b): 1} ; refused .($b): nothing binds `$b`
        (a.num)->given: {($given): 2} ; holds"#,
    );
}

#[test]
fn backslashes_make_text_literal() {
    assert_table(
        r"
        a: {\(k)\: \(v)\, \a->b\: 1} ; holds
        a: {\(k)\->v: {($v): \(v)\}} ; holds
        ~i.\list\: {at: ($i)} ; holds",
    );
}

#[test]
fn what_cannot_be_run_is_refused_with_its_place() {
    assert_table(
        r"
        a: [{(cel;object.a): 1}] ; refused .a[0].(cel;object.a): kubegate cannot run CEL
        a: {(num + num): 4} ; refused .a.(num + num): invalid expression
        a: (group_by(@, &x)) ; refused .a: invalid expression
        ($.a): 1 ; refused .($.a): invalid expression",
    );
}
