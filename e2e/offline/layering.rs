//! The top-level modules of `src` use each other in one direction, as `docs/architecture.md` says.

use std::fs;
use std::path::Path;

use proc_macro2::{TokenStream, TokenTree};
use walkdir::WalkDir;

/// Each module, and what it may use: a module, or one item of it.
const LAYERS: [(&str, &str); 11] = [
    ("k8s", ""),
    ("expr", "k8s"),
    ("policy", "k8s expr"),
    ("engine", "k8s expr policy"),
    ("net", "k8s"),
    ("images", "k8s net"),
    (
        "cluster",
        "k8s net engine::Lookups engine::LookupError engine::Roles engine::ServiceCall engine::Explainer \
         engine::GlobalValue engine::ImageLookups engine::RegistryDefaults policy::GlobalEntry policy::GlobalSource",
    ),
    ("admission", "k8s expr policy engine net images cluster"),
    (
        "controllers",
        "k8s expr policy engine net images cluster admission",
    ),
    (
        "proxy",
        "k8s expr policy engine net images cluster admission",
    ),
    (
        "cli",
        "k8s expr policy engine net images cluster admission controllers proxy",
    ),
];

/// Every path that the tokens after a `::` spell, with braces multiplied out.
fn paths(tokens: &[TokenTree]) -> Vec<String> {
    match tokens {
        [TokenTree::Ident(name), first, second, rest @ ..] if is_separator(first, second) => {
            let tails = paths(rest).into_iter();
            tails.map(|tail| format!("{name}::{tail}")).collect()
        }
        [TokenTree::Group(group), ..] => Vec::from_iter(group.stream())
            .split(|token| token.to_string() == ",")
            .flat_map(paths)
            .collect(),
        [other, ..] => vec![other.to_string()],
        [] => Vec::new(),
    }
}

fn is_separator(first: &TokenTree, second: &TokenTree) -> bool {
    let is_colon = |token: &TokenTree| matches!(token, TokenTree::Punct(it) if it.as_char() == ':');
    is_colon(first) && is_colon(second)
}

/// The paths from the crate's root that code `depth` modules beneath it names.
fn used(code: TokenStream, depth: usize) -> Vec<String> {
    let tokens = Vec::from_iter(code);
    let to_root = "super::".repeat(depth);
    let mut found = Vec::new();
    for (index, token) in tokens.iter().enumerate() {
        match token {
            TokenTree::Group(group) => {
                let is_module = index >= 2 && tokens[index - 2].to_string() == "mod";
                found.extend(used(group.stream(), depth + usize::from(is_module)));
            }
            TokenTree::Ident(name) if name == "crate" || name == "super" => {
                for path in paths(&tokens[index..]) {
                    let rooted = path.strip_prefix("crate::").or(path.strip_prefix(&to_root));
                    found.extend(rooted.map(str::to_owned));
                }
            }
            _ => {}
        }
    }
    found
}

/// What the file at `path` in `src` uses and may not.
fn forbidden(path: &str, code: &str) -> Vec<String> {
    let modules = path.trim_end_matches(".rs").trim_end_matches("/mod");
    let modules = Vec::from_iter(modules.split('/'));
    let Some((own, allowed)) = LAYERS.iter().find(|(name, _)| *name == modules[0]) else {
        return vec![format!("{} is not among the layers", modules[0])];
    };
    let is_allowed = |used: &str| {
        (allowed.split_whitespace().chain([*own]))
            .any(|name| format!("{used}::").starts_with(&format!("{name}::")))
    };
    let mut used = used(code.parse().unwrap(), modules.len());
    used.retain(|used| !is_allowed(used));
    used
}

/// The path in `src` and the text of each file that is not a test.
fn sources() -> Vec<(String, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut files = Vec::new();
    for entry in WalkDir::new(&root) {
        let file = entry.unwrap().into_path();
        let path = file.strip_prefix(&root).unwrap().to_str().unwrap();
        // A test may judge a lower layer by a higher one.
        let is_test = path.contains("/tests/") || path.ends_with("/tests.rs");
        if path.ends_with(".rs") && !is_test && !["lib.rs", "main.rs"].contains(&path) {
            files.push((path.to_owned(), fs::read_to_string(&file).unwrap()));
        }
    }
    assert!(files.len() > LAYERS.len());
    files
}

#[test]
fn no_module_uses_one_that_it_may_not() {
    let mut faults = Vec::new();
    for (path, code) in sources() {
        let found = forbidden(&path, &code);
        faults.extend(found.iter().map(|used| format!("{path}: {used}")));
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

/// A `matches!` or an `if let` elsewhere would still compile after a kind is added.
#[test]
fn only_the_code_that_builds_analyses_or_runs_a_rule_names_its_kind() {
    let mut naming = sources();
    naming.retain(|(_, code)| code.contains("RuleBody::"));
    let mut paths = Vec::from_iter(naming.into_iter().map(|(path, _)| path));
    paths.sort();
    let expected = [
        "engine/rule.rs",
        "policy/cel/definition.rs",
        "policy/cleanup.rs",
        "policy/reads/rule.rs",
        "policy/rule.rs",
    ];
    assert_eq!(paths, expected, "ask through a method in policy/kind.rs");
}

#[test]
fn a_layer_may_use_only_earlier_ones_so_there_is_no_cycle() {
    for (index, (name, allowed)) in LAYERS.iter().enumerate() {
        for used in allowed.split_whitespace() {
            let is_it = |(earlier, _): &(&str, &str)| used.split("::").next() == Some(earlier);
            assert!(LAYERS[..index].iter().any(is_it), "{name} uses {used}");
        }
    }
}

#[test]
fn a_forbidden_use_is_found_however_it_is_written() {
    for (code, expected) in [
        ("use crate::proxy::Parts;", "proxy::Parts"),
        ("use crate::{k8s::diff, proxy::{self}};", "proxy::self"),
        ("use crate::engine::{Lookups, Request};", "engine::Request"),
        ("use crate::*;", "*"),
        ("use super::super::cli;", "cli"),
        ("mod a { use super::super::super::cli; }", "cli"),
        ("fn f() { g!($crate::policy::f()) }", "policy::f"),
        ("mod a { use super::super::api; }", ""),
        ("pub(crate) fn f() {} // crate::proxy", ""),
    ] {
        assert_eq!(
            forbidden("cluster/a.rs", code).join(" "),
            expected,
            "{code}"
        );
    }
    assert_eq!(forbidden("gate.rs", ""), ["gate is not among the layers"]);
}
