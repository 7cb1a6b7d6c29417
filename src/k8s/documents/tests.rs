use std::{fs, os::unix::fs::symlink};

use serde_json::json;

use super::*;

fn values(bytes: &[u8]) -> Vec<Value> {
    parse("f", bytes)
        .unwrap()
        .into_iter()
        .map(|document| document.value)
        .collect()
}

#[test]
fn every_way_of_saving_gives_the_same_documents() {
    let clean = "apiVersion: v1\nkind: Pod\nnote: |\n  é\n  b\n---\napiVersion: v1\nkind: Pod\nmode: 0644\n";
    let expected = [
        json!({"apiVersion": "v1", "kind": "Pod", "note": "é\nb\n"}),
        json!({"apiVersion": "v1", "kind": "Pod", "mode": 420}),
    ];
    let windows = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
    let saved: [Vec<u8>; 10] = [
        clean.into(),
        windows.clone().into(),
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        windows.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        clean.replace("---\n", "---\n\u{feff}").into(),
        format!("---\n# Source: a\n---\n# Source: b\n{clean}---\n").into(),
        format!("\u{feff}{:#}\n{:#}", expected[0], expected[1]).into(),
        json!(expected).to_string().into(),
        json!({"kind": "List", "items": [{"kind": "List", "items": expected}]})
            .to_string()
            .into(),
        r#"{apiVersion: v1, kind: PodList, items: [{note: "é\nb\n"}, {mode: 420}]}"#.into(),
    ];
    for (index, bytes) in saved.iter().enumerate() {
        assert_eq!(values(bytes), expected, "variant {index}");
    }
}

#[test]
fn a_kind_that_only_ends_in_list_is_one_document() {
    assert_eq!(
        values(b"kind: AllowList\nspec: {}"),
        [json!({"kind": "AllowList", "spec": {}})]
    );
    assert_eq!(values(b"kind: List\nitems:"), [] as [Value; 0]);
}

#[test]
fn origins_name_the_first_line() {
    for text in ["\na: 1\n---\n\nb: 2", "\n{\n}\n\n{}"] {
        let origins: Vec<_> = parse("f", text.as_bytes())
            .unwrap()
            .iter()
            .map(|found| found.origin.to_string())
            .collect();
        assert_eq!(origins, ["f:2", "f:5"]);
    }
}

#[test]
fn errors_name_the_place_and_hide_the_data() {
    let cases: [(&[u8], &str); 6] = [
        (b"kind: Secret\ndata:\n  key: hunter2: x", "f:3:"),
        (
            b"{\"a\": 1,\n \"key\": \"hunter2\" \"b\"}",
            "f:2:19: expected `,` or `}`",
        ),
        (b"a: 1\nkey: hunter2\xe9", "f:2: the text is not UTF-8"),
        (b"a: 1\n\0\n---\nkey: hunter2", "f:2: the text has a NUL"),
        (b"\xff\xfea\0b", "f:1: the text is not UTF-8 or UTF-16"),
        (b"a\0:\0 \x001\0", "f:1: the text has a NUL"),
    ];
    for (bytes, start) in cases {
        let message = parse("f", bytes).unwrap_err().to_string();
        assert!(
            message.starts_with(start) && !message.contains("hunter2"),
            "{message}"
        );
    }
}

#[test]
fn errors_name_causes_that_are_hard_to_see() {
    for (text, hint) in [
        ("```yaml\na: 1", "fence"),
        ("a:\u{a0}1\nb: 2", "non-breaking"),
        ("a:\n\tb: 1", "spaces"),
        ("a: 1\n{{- if .Values.b }}\nb: 2", "helm template"),
    ] {
        let message = parse("f", text.as_bytes()).unwrap_err().to_string();
        assert!(message.contains(hint), "{message}");
    }
}

#[test]
fn folders_give_each_manifest_once_in_order() {
    let folder = tempfile::tempdir().unwrap();
    let root = folder.path();
    for (name, text) in [
        ("..2026/b.yaml", "n1: b"),
        ("a/x.YML", "n1: a"),
        ("c.json", r#"{"n1": "c"}"#),
        ("README.md", "a: : :"),
        ("._c.json", "\0"),
    ] {
        fs::create_dir_all(root.join(name).parent().unwrap()).unwrap();
        fs::write(root.join(name), text).unwrap();
    }
    for (target, link) in [
        ("..2026", "..data"),
        ("..data/b.yaml", "b.yaml"),
        ("..", "a/up"),
        ("gone", ".#c.json"),
        ("gone", "result"),
    ] {
        symlink(target, root.join(link)).unwrap();
    }
    let found = read(&[root.to_owned(), root.join("c.json")]).unwrap();
    let names: Vec<_> = found
        .iter()
        .map(|document| document.value["n1"].clone())
        .collect();
    assert_eq!(names, ["a", "b", "c"]);

    symlink("gone", root.join("d.yaml")).unwrap();
    assert!(
        read(&[root.to_owned()])
            .unwrap_err()
            .to_string()
            .contains("d.yaml: No such file")
    );
}
