//! Evaluates CEL on an object of which nothing is known, one case at a time.
//!
//! What cannot be worked out stays a formula over the object as it was sent, so equal formulas have
//! equal values. Where one decides a branch, each answer makes a case of its own.

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;

use serde_json::Value as Json;

use super::Untranslatable;
use crate::expr::cel::{Access, Call, Environment, Fold, Global, Loop, Node};
use crate::k8s::pod_controllers::CONTAINER_LISTS;
use crate::k8s::pointer::escape;

/// For all cases together.
const MAX_STEPS: usize = 1_000_000;
const LONGEST_TEXT: usize = 1024;
const FIELD: &str = ".";
const ELEMENT: &str = "element";
pub(super) const ERROR: &str = "error";
pub(super) const POSITION: &str = "position";

/// The number of a [`Formula`]. Equal formulas share one.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Symbol(usize);

#[derive(PartialEq, Eq, Hash)]
pub(super) enum Formula {
    /// The object as it was sent.
    Sent,
    Scalar(Json),
    /// These fields, set or removed, over those of another map.
    Map(Option<Symbol>, BTreeMap<String, Option<Symbol>>),
    List(Vec<Symbol>),
    /// A list, with one more element somewhere in it.
    Grown(Symbol, Symbol),
    /// A list of containers that was sent, and what a patch has made of any one of them. The others
    /// may have changed too, so each patch gives it a new `version`.
    Containers {
        list: Symbol,
        element: Symbol,
        version: usize,
    },
    Optional(Option<Symbol>),
    Call(&'static str, Vec<Symbol>),
}

pub(super) type Found<T = Symbol> = Result<T, Untranslatable>;

pub(super) struct SymbolicEvaluator<'a> {
    environment: &'a Environment,
    formulas: Vec<Rc<Formula>>,
    symbols: HashMap<Rc<Formula>, Symbol>,
    /// This case's answers, in the order of the questions.
    choices: Vec<bool>,
    answers: HashMap<Symbol, bool>,
    /// The constants that this case takes some formulas to be equal to.
    constants: HashMap<Symbol, Symbol>,
    steps: usize,
    /// How many loops are open whose variable stands for every element. Nothing is decided in them.
    depth: usize,
    pub(super) object: Symbol,
    pub(super) variables: HashMap<usize, Symbol>,
    pub(super) locals: Vec<Symbol>,
    /// Whether a field was read that is surely missing.
    pub(super) has_erred: bool,
}

impl<'a> SymbolicEvaluator<'a> {
    pub(super) const SENT: Symbol = Symbol(0);

    pub(super) fn new(environment: &'a Environment) -> Self {
        Self {
            environment,
            formulas: vec![Rc::new(Formula::Sent)],
            symbols: HashMap::new(),
            choices: Vec::new(),
            answers: HashMap::new(),
            constants: HashMap::new(),
            steps: 0,
            depth: 0,
            object: Self::SENT,
            variables: HashMap::new(),
            locals: Vec::new(),
            has_erred: false,
        }
    }

    /// False once every case has been seen.
    pub(super) fn next_case(&mut self) -> bool {
        self.answers.clear();
        self.constants.clear();
        while let Some(choice) = self.choices.pop() {
            if choice {
                self.choices.push(false);
                return true;
            }
        }
        false
    }

    /// For the rest of this case.
    pub(super) fn assume_kind(&mut self, kind: &str) {
        let (field, kind) = (self.field(Self::SENT, "kind"), self.scalar(kind));
        self.constants.extend(field.map(|field| (field, kind)));
    }

    /// Whether this case has settled that a field is missing.
    pub(super) fn lacks(&mut self, holder: Symbol, key: &str) -> bool {
        let has = self.has(holder, key);
        self.answers.get(&has) == Some(&false)
    }

    pub(super) fn spend(&mut self) -> Found<()> {
        self.steps += 1;
        match self.steps > MAX_STEPS {
            true => Err("it has too many branches to tell whether it may run twice".into()),
            false => Ok(()),
        }
    }

    pub(super) fn symbol(&mut self, formula: Formula) -> Symbol {
        let symbol = *(self.symbols.entry(Rc::new(formula))).or_insert_with_key(|formula| {
            self.formulas.push(formula.clone());
            Symbol(self.formulas.len() - 1)
        });
        self.constants.get(&symbol).copied().unwrap_or(symbol)
    }

    pub(super) fn formula(&self, symbol: Symbol) -> Rc<Formula> {
        (self.formulas.get(symbol.0).cloned()).unwrap_or_else(|| Rc::new(Formula::Sent))
    }

    pub(super) fn apply(&mut self, name: &'static str, arguments: &[Symbol]) -> Symbol {
        self.symbol(Formula::Call(name, arguments.to_vec()))
    }

    fn scalar(&mut self, json: impl Into<Json>) -> Symbol {
        self.symbol(Formula::Scalar(json.into()))
    }

    pub(super) fn text(&self, symbol: Symbol) -> Option<String> {
        match &*self.formula(symbol) {
            Formula::Scalar(Json::String(text)) => Some(text.clone()),
            _ => None,
        }
    }

    /// `None` only inside a loop.
    fn truth(&mut self, test: Symbol) -> Option<bool> {
        match *self.formula(test) {
            Formula::Scalar(Json::Bool(holds)) => Some(holds),
            _ => (self.depth == 0).then(|| self.decide(test)),
        }
    }

    pub(super) fn decide(&mut self, test: Symbol) -> bool {
        if let Formula::Scalar(Json::Bool(holds)) = *self.formula(test) {
            return holds;
        }
        let asked = self.answers.len();
        *self.answers.entry(test).or_insert_with(|| {
            self.choices.get(asked).copied().unwrap_or_else(|| {
                self.choices.push(true);
                true
            })
        })
    }

    pub(super) fn holds(&mut self, node: &Node) -> Found<bool> {
        self.value(node).map(|test| self.decide(test))
    }

    pub(super) fn value(&mut self, node: &Node) -> Found {
        self.spend()?;
        Ok(match node {
            Node::Constant(json) => self.constant(json)?,
            Node::Global(Global::Object) => self.object,
            Node::Global(_) | Node::Uint(_) | Node::Bytes(_) | Node::Type(_) => {
                let name = self.scalar(format!("{node:?}"));
                self.apply("fixed", &[name])
            }
            Node::Variable(position) => self.variable(*position)?,
            Node::Local(distance) => *self.locals.iter().nth_back(*distance).ok_or(UNREAD)?,
            Node::Select(holder, key, access) => {
                let holder = self.value(holder)?;
                self.select(holder, key, *access)
            }
            Node::Index(operands, access) => {
                let [holder, key] = &**operands;
                let (holder, key) = (self.value(holder)?, self.value(key)?);
                self.index(holder, key, *access)
            }
            Node::List(items) => {
                let items = items.iter().map(|(item, _)| self.value(item));
                let items = items.collect::<Found<_>>()?;
                self.symbol(Formula::List(items))
            }
            Node::Map(entries) => {
                let mut fields = BTreeMap::new();
                for (key, field, _) in entries {
                    let key = self.value(key)?;
                    let key = self.text(key).ok_or("a key of a map in it is computed")?;
                    fields.insert(key, Some(self.value(field)?));
                }
                self.symbol(Formula::Map(None, fields))
            }
            Node::Logic { decisive, operands } => {
                let [left, right] = &**operands;
                let left = self.value(left)?;
                match self.truth(left) {
                    Some(holds) if holds == *decisive => self.scalar(holds),
                    Some(_) => self.value(right)?,
                    None => {
                        let right = self.value(right)?;
                        self.apply(if *decisive { "||" } else { "&&" }, &[left, right])
                    }
                }
            }
            Node::Conditional(operands) => {
                let [test, then, otherwise] = &**operands;
                let test = self.value(test)?;
                match self.truth(test) {
                    Some(holds) => self.value(if holds { then } else { otherwise })?,
                    None => {
                        let operands = [test, self.value(then)?, self.value(otherwise)?];
                        self.apply("?:", &operands)
                    }
                }
            }
            Node::Fallback { unwrap, operands } => {
                let [subject, fallback] = &**operands;
                let subject = self.value(subject)?;
                match *self.formula(subject) {
                    Formula::Optional(Some(inner)) if *unwrap => inner,
                    Formula::Optional(None) => self.value(fallback)?,
                    _ => {
                        let operands = [subject, self.value(fallback)?];
                        self.apply(if *unwrap { "orValue" } else { "or" }, &operands)
                    }
                }
            }
            Node::Bind(operands) => {
                let [value, body] = &**operands;
                let value = self.value(value)?;
                self.with_local(value, body)?
            }
            Node::OptMap { .. } => return Err("it uses `optMap` in a mutation".into()),
            Node::Loop(each) => self.comprehension(each)?,
            Node::Call(call) => self.call(call)?,
        })
    }

    pub(super) fn with_local(&mut self, local: Symbol, body: &Node) -> Found {
        self.locals.push(local);
        let found = self.value(body);
        self.locals.pop();
        found
    }

    fn constant(&mut self, json: &Json) -> Found {
        self.spend()?;
        let formula = match json {
            Json::Array(items) => {
                let items = items.iter().map(|item| self.constant(item));
                Formula::List(items.collect::<Found<_>>()?)
            }
            Json::Object(fields) => {
                let fields = (fields.iter())
                    .map(|(key, field)| Ok((key.clone(), Some(self.constant(field)?))));
                Formula::Map(None, fields.collect::<Found<_>>()?)
            }
            scalar => Formula::Scalar(scalar.clone()),
        };
        Ok(self.symbol(formula))
    }

    /// It keeps the value that it had when it was first used.
    fn variable(&mut self, position: usize) -> Found {
        if let Some(found) = self.variables.get(&position) {
            return Ok(*found);
        }
        let depth = std::mem::take(&mut self.depth);
        let found = self.value(self.environment.variable(position).ok_or(UNREAD)?)?;
        self.depth = depth;
        self.variables.insert(position, found);
        Ok(found)
    }

    /// `None` if it is surely missing.
    pub(super) fn field(&mut self, holder: Symbol, key: &str) -> Option<Symbol> {
        if let Formula::Map(base, fields) = &*self.formula(holder) {
            return (fields.get(key).copied()).unwrap_or_else(|| self.field((*base)?, key));
        }
        let key = self.scalar(key);
        Some(self.apply(FIELD, &[holder, key]))
    }

    pub(super) fn has(&mut self, holder: Symbol, key: &str) -> Symbol {
        match &*self.formula(holder) {
            Formula::Map(Some(base), fields) if !fields.contains_key(key) => self.has(*base, key),
            Formula::Map(_, fields) => self.scalar(fields.get(key).is_some_and(Option::is_some)),
            _ => {
                let key = self.scalar(key);
                self.apply("has", &[holder, key])
            }
        }
    }

    fn select(&mut self, holder: Symbol, key: &str, access: Access) -> Symbol {
        let field = match (&*self.formula(holder), access) {
            (Formula::Optional(None), Access::Test) => return self.scalar(false),
            (Formula::Optional(None), _) => return holder,
            (Formula::Optional(Some(inner)), Access::Required) => {
                return self.select(*inner, key, Access::Optional);
            }
            (Formula::Optional(Some(inner)), _) => return self.select(*inner, key, access),
            _ => self.field(holder, key),
        };
        match (access, field) {
            (Access::Test, _) => self.has(holder, key),
            (Access::Required, Some(field)) => field,
            (Access::Required, None) => {
                self.has_erred = true;
                self.apply(ERROR, &[])
            }
            (Access::Optional, None) => self.symbol(Formula::Optional(None)),
            (Access::Optional, Some(field)) => {
                let has = self.has(holder, key);
                match self.truth(has) {
                    Some(has) => self.symbol(Formula::Optional(has.then_some(field))),
                    None => self.apply("optional", &[has, field]),
                }
            }
        }
    }

    fn index(&mut self, holder: Symbol, key: Symbol, access: Access) -> Symbol {
        if let Some(key) = self.text(key) {
            return self.select(holder, &key, access);
        }
        match self.containers(holder) {
            _ if access != Access::Required => self.apply("[?]", &[holder, key]),
            Some((list, element)) if key == self.apply(POSITION, &[list]) => element,
            _ => self.apply("[]", &[holder, key]),
        }
    }

    /// The keys that lead to a field of the object as it was sent.
    pub(super) fn path(&self, mut field: Symbol) -> Option<Vec<String>> {
        let mut keys = Vec::new();
        while field != Self::SENT {
            let Formula::Call(FIELD, operands) = &*self.formula(field) else {
                return None;
            };
            keys.insert(0, self.text(*operands.last()?)?);
            field = *operands.first()?;
        }
        Some(keys)
    }

    /// For a list of containers: the list as it was sent, and any one element as it is now.
    pub(super) fn containers(&mut self, list: Symbol) -> Option<(Symbol, Symbol)> {
        if let Formula::Containers { list, element, .. } = *self.formula(list) {
            return Some((list, element));
        }
        let is_containers = CONTAINER_LISTS.contains(&self.path(list)?.last()?.as_str());
        is_containers.then(|| (list, self.apply(ELEMENT, &[list])))
    }

    /// Elements or keys that `range` surely has.
    fn members(&mut self, range: Symbol) -> Vec<Symbol> {
        match &*self.formula(range) {
            Formula::List(items) => items.clone(),
            Formula::Grown(list, added) => [self.members(*list), vec![*added]].concat(),
            Formula::Map(_, fields) => (fields.iter().filter(|(_, field)| field.is_some()))
                .map(|(key, _)| self.scalar(key.as_str()))
                .collect(),
            _ => Vec::new(),
        }
    }

    fn comprehension(&mut self, each: &Loop) -> Found {
        let range = self.value(&each.range)?;
        self.depth += 1;
        let found = self.fold(each, range);
        self.depth -= 1;
        found
    }

    fn fold(&mut self, each: &Loop, mut range: Symbol) -> Found {
        if matches!(each.fold, Fold::Exists | Fold::All) {
            let decisive = each.fold == Fold::Exists;
            let mut is_open = !matches!(*self.formula(range), Formula::List(_));
            for member in self.members(range) {
                let test = self.with_local(member, &each.step)?;
                match self.truth(test) {
                    Some(holds) if holds == decisive => return Ok(test),
                    found => is_open |= found.is_none(),
                }
            }
            if !is_open {
                return Ok(self.scalar(!decisive));
            }
            while let Formula::Grown(list, added) = *self.formula(range)
                && self.with_local(added, &each.step)? == self.scalar(!decisive)
            {
                range = list;
            }
        }
        let depth = self.scalar(self.depth);
        let (local, mut operands) = (self.apply("local", &[depth]), vec![range]);
        for body in each.filter.iter().chain([&each.step]) {
            operands.push(self.with_local(local, body)?);
        }
        let empty = self.symbol(Formula::List(Vec::new()));
        // A list that has been filtered has no element left that fails the filter.
        let finds_none = match (&*self.formula(range), operands.as_slice()) {
            (Formula::Call("filter", earlier), [_, test]) => {
                earlier.last() == Some(&self.not(*test))
            }
            _ => false,
        };
        Ok(match each.fold {
            Fold::Filter | Fold::List if range == empty => empty,
            Fold::Filter if finds_none => empty,
            Fold::Exists if finds_none => self.scalar(false),
            _ => self.apply(each.fold.name(), &operands),
        })
    }

    fn equals(&mut self, left: Symbol, right: Symbol) -> Symbol {
        let (own, other) = (self.formula(left), self.formula(right));
        match (&*own, &*other) {
            _ if left == right => self.scalar(true),
            (Formula::Scalar(Json::Number(_)), Formula::Scalar(Json::Number(_))) => {
                self.apply("==", &[left, right])
            }
            (Formula::Call(..), Formula::Scalar(constant)) => {
                let test = self.apply("==", &[left, right]);
                if constant.is_string() && self.truth(test) == Some(true) {
                    self.constants.insert(left, right);
                }
                test
            }
            (Formula::Optional(_), _) => self.apply("==", &[left, right]),
            (_, Formula::Scalar(_)) => self.scalar(false),
            _ => self.apply("==", &[left, right]),
        }
    }

    fn not(&mut self, test: Symbol) -> Symbol {
        match self.truth(test) {
            Some(holds) => self.scalar(!holds),
            None => self.apply("!", &[test]),
        }
    }

    fn contains(&mut self, holder: Symbol, wanted: Symbol) -> Symbol {
        match (&*self.formula(holder), self.text(wanted)) {
            (Formula::List(items), _) if self.depth == 0 => {
                let is_listed = items.iter().any(|item| {
                    let test = self.equals(wanted, *item);
                    self.decide(test)
                });
                self.scalar(is_listed)
            }
            _ if self.members(holder).contains(&wanted) => self.scalar(true),
            (_, Some(key)) => self.has(holder, &key),
            (_, None) => self.apply("in", &[wanted, holder]),
        }
    }

    fn call(&mut self, call: &Call) -> Found {
        let arguments = call.arguments.iter().map(|argument| self.value(argument));
        let arguments = arguments.collect::<Found<Vec<_>>>()?;
        let texts = arguments.iter().map(|argument| self.text(*argument));
        let text = (texts.collect::<Option<String>>()).filter(|it| it.len() <= LONGEST_TEXT);
        Ok(match (call.name, arguments.as_slice(), text) {
            ("dyn", &[only], _) => only,
            ("_+_" | "string", _, Some(text)) => self.scalar(text),
            ("jsonpatch.escapeKey", _, Some(text)) => self.scalar(escape(&text).to_string()),
            ("!_", &[test], _) => self.not(test),
            ("_==_", &[left, right], _) => self.equals(left, right),
            ("_!=_", &[left, right], _) => {
                let test = self.equals(left, right);
                self.not(test)
            }
            ("@in", &[wanted, holder], _) => self.contains(holder, wanted),
            ("hasValue", &[only], _) if let Formula::Optional(inner) = *self.formula(only) => {
                self.scalar(inner.is_some())
            }
            ("size", &[only], _) if let Formula::List(items) = &*self.formula(only) => {
                self.scalar(items.len())
            }
            ("_>_" | "_<_", &[left, right], _) if left == right => self.scalar(false),
            // Containers differ in their names.
            ("indexOf", &[holder, wanted], _)
                if let Some((list, element)) = self.containers(holder)
                    && element == wanted =>
            {
                self.apply(POSITION, &[list])
            }
            (name, arguments, _) => self.apply(name, arguments),
        })
    }
}

const UNREAD: &str = "it cannot be read";
