//! The JMESPath functions that have an equivalent in the API server's CEL.

use serde_json::Value as Json;

use super::arithmetic;
use super::code::{Code, call, code};
use super::jmespath::{either, try_then};
use super::logic::{FALSE, Test};
use super::scope::{Evaluated, Translated};
use super::text::Str;
use super::value::{BOOL, INT, LIST, Layout, MAP, NULL, NUMBER, STRING, Types, Value};

/// To support another function, add an arm. `takes` gives the types that the engine accepts.
pub(super) fn call(name: &str, arguments: &[Value]) -> Translated {
    let takes = |types: &[Types], value: Value| {
        let fits = arguments
            .iter()
            .zip(types)
            .map(|(argument, types)| argument.bind(|it| it.is(*types)));
        Evaluated::from(value).refused_if(!Test::all(fits))
    };
    // A method of the first argument. All arguments must be strings.
    let string_method = |text: &Value, method: &str, result: Types| {
        let rest = Code::join(arguments.iter().skip(1).map(|it| it.code.clone()), ", ");
        let call = code!("{}.{method}({rest})", text.code);
        takes(&[STRING; 3], Value::typed(&call, result))
    };
    if let Some(found) = arithmetic::call(name, arguments) {
        return Ok(found);
    }
    Ok(match (name, arguments) {
        ("length", [value]) => takes(&[STRING | LIST | MAP], length(value)),
        ("keys", [map]) => {
            let key = Code::fresh();
            takes(&[MAP], unordered(&code!("{}.map({key}, {key})", map.code)))
        }
        ("values", [map]) => takes(&[MAP], map.then(values)),
        ("contains", [holder, wanted]) if holder.element().is_comparable_to(wanted) => {
            takes(&[STRING | LIST], Value::of_test(&contains(holder, wanted)))
        }
        ("starts_with", [text, _]) => string_method(text, "startsWith", BOOL),
        ("ends_with", [text, _]) => string_method(text, "endsWith", BOOL),
        ("replace_all", [text, old, _]) if is_non_empty(old) => {
            string_method(text, "replace", STRING)
        }
        ("split", [text, separator]) if is_non_empty(separator) => {
            string_method(text, "split", LIST)
        }
        ("to_upper", [text]) => takes(&[STRING], change_case(text, "upperAscii")),
        ("to_lower", [text]) => takes(&[STRING], change_case(text, "lowerAscii")),
        ("regex_match", [regex, text]) if is_non_empty(regex) => {
            let fits = call!("{}.matches({})", as_text(text).code(), regex.text().code());
            takes(&[STRING, STRING | NUMBER], Value::of_test(&fits))
        }
        ("pattern_match", [pattern, text]) => {
            let fits = pattern
                .text()
                .bind(|pattern| pattern.covers(&as_text(text)));
            takes(&[STRING, STRING | NUMBER], Value::of_test(&fits))
        }
        ("regex_replace_all" | "regex_replace_all_literal", [regex, text, new])
            if let (Some(regex), Some(new)) = (regex.known_str(), new.known_str())
                && (name.ends_with("literal") || !new.contains('$'))
                && let Some(replaced) = regex_replace(regex, text, new) =>
        {
            takes(&[STRING, STRING | NUMBER], replaced)
        }
        ("trim_prefix", [text, prefix]) => {
            let trim = |text: &Value| {
                let (text, prefix) = (&text.code, &prefix.code);
                let rest = code!("dyn({text}.substring(size({prefix})))");
                let trimmed = call!("{text}.startsWith({prefix})").pick(rest, text.clone());
                Value::new(trimmed, STRING)
            };
            takes(&[STRING; 2], text.then(trim))
        }
        ("truncate", [text, length])
            if let Some(length) = length.known.as_deref().and_then(Json::as_i64) =>
        {
            let cut = |text: &Value| {
                let end = code!("[size({}), {}].min()", text.code, length.max(0));
                Value::typed(&code!("{}.substring(0, {end})", text.code), STRING)
            };
            takes(&[STRING], text.then(cut))
        }
        ("equal_fold", [left, right]) => {
            let [left, right] = [left, right].map(|side| change_case(side, "lowerAscii").code);
            takes(&[STRING; 2], Value::of_test(&left.is("==", right)))
        }
        ("to_boolean", [text]) => {
            let lower = Str::Computed(code!("{}.lowerAscii()", text.code));
            Evaluated::from(Value::of_test(&lower.equals(&"true".into())))
                .refused_if(!(text.is(STRING) & lower.is_among(["true", "false"])))
        }
        ("join", [separator, list]) if list.layout == Layout::default() => {
            let joined = code!("{}.join({})", list.code, separator.code);
            let is_texts = list.bind(|list| list.is(LIST) & list.all(|it| it.is(STRING)));
            Evaluated::from(Value::typed(&joined, STRING))
                .refused_if(!(separator.is(STRING) & is_texts))
        }
        ("label_match", [wanted, labels]) => {
            let differs = |wanted: &Value, labels: &Value| {
                wanted.any_entry(|key, value| {
                    let (key, labels) = (key.code(), &labels.code);
                    !key.is("in", labels) | code!("{labels}[{key}]").is("!=", &value.code)
                })
            };
            let differs = wanted.bind(|wanted| labels.bind(|labels| differs(wanted, labels)));
            takes(&[MAP; 2], Value::of_test(&!differs))
        }
        ("items", [map, key_name, value_name])
            if let (Some(key_name), Some(value_name)) =
                (key_name.known_str(), value_name.known_str())
                && key_name != value_name =>
        {
            let pairs = |map: &Value| {
                let (key, [key_name, value_name]) =
                    (Code::fresh(), [key_name, value_name].map(Code::string));
                let pair = code!(
                    "{{{key_name}: dyn({key}), {value_name}: {}[{key}]}}",
                    map.code
                );
                let pairs = code!("{}.map({key}, dyn({pair}))", map.code);
                unordered(&pairs.unknown_if(map.is(LIST)))
            };
            takes(&[MAP | LIST], map.then(pairs))
        }
        ("type", [value]) => value.then(type_name).into(),
        ("to_string", [value]) => Value::of_text(&value.as_text("null")).into(),
        ("to_array", [value]) => {
            let wrap = |value: &Value| {
                let mut single = value.clone();
                single.layout = Layout::default();
                either(&value.is(LIST), value, &Value::list(&[single])?)
            };
            let mut list = try_then(value, wrap)?;
            list.types = LIST;
            list.into()
        }
        ("not_null", _) => {
            let first =
                |rest: Value, value| try_then(value, |value| either(&value.is(NULL), &rest, value));
            arguments.iter().try_rfold(Value::null(), first)?.into()
        }
        ("sort", [list]) => {
            let is_all = |list: &Value, types| list.all(|element| element.is(types));
            let sorts =
                list.bind(|list| list.is(LIST) & (is_all(list, STRING) | is_all(list, NUMBER)));
            let mut sorted = list.with_code(list.code.clone());
            sorted.layout.is_unordered = true;
            Evaluated::from(sorted).refused_if(!sorts)
        }
        _ => return Err(format!("it calls `{name}` in a way that CEL cannot follow").into()),
    })
}

fn is_non_empty(text: &Value) -> bool {
    text.known_str().is_some_and(|text| !text.is_empty())
}

fn type_name(value: &Value) -> Value {
    #[rustfmt::skip]
    let names = [(BOOL, "boolean"), (NUMBER, "number"), (STRING, "string"), (LIST, "array"), (MAP, "object")];
    let name = |name: &str| Value::of_text(&name.into());
    (names.into_iter()).fold(name("null"), |other, (types, own)| {
        Value::choose(&value.is(types), &name(own), &other)
    })
}

/// CEL cannot replace by a regex. `None` unless it is plain text, or can match only at one end.
fn regex_replace(regex: &str, text: &Value, new: &str) -> Option<Value> {
    let is_plain = !regex.is_empty() && !regex.contains(|it| r"\.+*?()|[]{}^$".contains(it));
    let is_simple = !regex.contains('|') && !regex.contains("(?") && !regex.contains(r"\Q");
    let is_at_start = (regex.strip_prefix('^')).is_some_and(|it| !it.starts_with(['*', '?', '{']));
    let is_at_end = (regex.strip_suffix(".*").or(regex.strip_suffix('$')))
        .is_some_and(|rest| !rest.ends_with('\\'));
    let (pattern, new) = (Code::string(regex), Code::string(new));
    let replace = |text: &Value| {
        let (found, own) = (code!("size({}.find({pattern}))", text.code), &text.code);
        let replaced = match (is_plain, is_at_start) {
            (true, _) => return Value::typed(&code!("{own}.replace({pattern}, {new})"), STRING),
            (_, true) => code!("dyn({new} + {own}.substring({found}))"),
            // A `.` stops at the end of a line.
            _ => code!("dyn({own}.substring(0, size({own}) - {found}) + {new})")
                .unknown_if(call!(r"{own}.contains('\n')")),
        };
        Value::new(
            text.text().matches(regex).pick(replaced, own.clone()),
            STRING,
        )
    };
    (is_plain || is_simple && (is_at_start || is_at_end))
        .then(|| Value::typed(&as_text(text).code(), STRING).then(replace))
}

fn unordered(list: &Code) -> Value {
    let mut list = Value::typed(list, LIST);
    list.layout.is_unordered = true;
    list
}

pub(super) fn values(map: &Value) -> Value {
    let key = Code::fresh();
    unordered(&code!("{0}.map({key}, {0}[{key}])", map.code))
}

fn length(value: &Value) -> Value {
    let size = |value: &Value| Value::typed(&code!("size({})", value.code), INT);
    match value.layout.depth {
        0 => size(value),
        _ => value.then(|value| Value::choose(&value.is(LIST), &value.length(), &size(value))),
    }
}

fn contains(holder: &Value, wanted: &Value) -> Test {
    wanted.bind(|wanted| {
        let in_text = |text: &Value| match wanted.is(STRING) {
            FALSE => FALSE,
            is_text => is_text & call!("{}.contains({})", text.code, wanted.code),
        };
        let in_list = |list: &Value| list.any(|element| element.code.is("==", &wanted.code));
        holder.by_type(&[(STRING, &in_text), (LIST, &in_list)])
    })
}

/// CEL changes the case of ASCII letters only.
fn change_case(text: &Value, method: &str) -> Value {
    text.then(|text| {
        let is_ascii = text.text().matches("^[[:ascii:]]*$");
        let changed =
            code!("dyn({}.{method}())", text.code).unknown_if(text.is(STRING) & !is_ascii);
        Value::new(changed, STRING)
    })
}

/// A number becomes text at the precision of a 32-bit float, which small integers keep.
fn as_text(value: &Value) -> Str {
    if !value.may_be(NUMBER) {
        return value.text();
    }
    let text = value.then(|value| {
        let is_small = value.is(INT) & value.code.is("<", 1 << 24) & value.code.is(">", -(1 << 24));
        Value::new(
            is_small.pick(
                code!("dyn(string({}))", value.code),
                value.code.unknown_if(value.is(NUMBER)),
            ),
            STRING,
        )
    });
    text.text()
}
