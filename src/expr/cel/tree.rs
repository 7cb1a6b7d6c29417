//! The compiled form of an expression.

use serde_json::Value;

use super::Global;
use super::library::{CompiledRegex, Function};
use super::types::Type;

#[derive(Debug)]
pub(crate) enum Node {
    /// Any literal that JSON can hold, lists and maps of literals included.
    Constant(Value),
    Uint(u64),
    Bytes(Box<[u8]>),
    Type(Type),
    Global(Global),
    /// A position in the environment's `variables`.
    Variable(usize),
    /// A macro's variable, counted outward from the innermost.
    Local(usize),
    Select(Box<Node>, Box<str>, Access),
    Index(Box<[Node; 2]>, Access),
    /// Each element, and whether it is optional.
    List(Vec<(Node, bool)>),
    /// Each key and value, and whether the value is optional.
    Map(Vec<(Node, Node, bool)>),
    /// `&&` when `decisive` is false, `||` when it is true.
    Logic {
        decisive: bool,
        operands: Box<[Node; 2]>,
    },
    Conditional(Box<[Node; 3]>),
    /// `orValue` when `unwrap`, else `or`. The fallback is evaluated only when it is needed.
    Fallback {
        unwrap: bool,
        operands: Box<[Node; 2]>,
    },
    /// A value, and the body that sees it.
    Bind(Box<[Node; 2]>),
    OptMap {
        flat: bool,
        operands: Box<[Node; 2]>,
    },
    Loop(Box<Loop>),
    Call(Box<Call>),
}

impl Node {
    /// The expressions directly inside this one.
    pub(crate) fn operands(&self) -> Vec<&Self> {
        match self {
            Self::Constant(_)
            | Self::Uint(_)
            | Self::Bytes(_)
            | Self::Type(_)
            | Self::Global(_)
            | Self::Variable(_)
            | Self::Local(_) => Vec::new(),
            Self::Select(operand, ..) => vec![operand],
            Self::List(items) => items.iter().map(|(item, _)| item).collect(),
            Self::Map(entries) => entries
                .iter()
                .flat_map(|(key, value, _)| [key, value])
                .collect(),
            Self::Index(operands, _)
            | Self::Logic { operands, .. }
            | Self::Fallback { operands, .. }
            | Self::Bind(operands)
            | Self::OptMap { operands, .. } => operands.iter().collect(),
            Self::Conditional(operands) => operands.iter().collect(),
            Self::Loop(each) => [&each.range, &each.step]
                .into_iter()
                .chain(&each.filter)
                .collect(),
            Self::Call(call) => call.arguments.iter().collect(),
        }
    }
}

/// What a selection gives.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Access {
    /// `a.b`: the value, or an error.
    Required,
    /// `a.?b`: an optional.
    Optional,
    /// `has(a.b)`.
    Test,
}

#[derive(Debug)]
pub(crate) struct Loop {
    pub(crate) fold: Fold,
    /// Whether both the index or key and the value are bound.
    pub(crate) pairs: bool,
    pub(crate) range: Node,
    pub(crate) filter: Option<Node>,
    pub(crate) step: Node,
}

/// What a loop makes of its steps.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Fold {
    All,
    Exists,
    ExistsOne,
    Filter,
    List,
    SortBy,
    Map,
    Entries,
}

impl Fold {
    /// The macro that has this fold.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::All => "all",
            Self::Exists => "exists",
            Self::ExistsOne => "exists_one",
            Self::Filter => "filter",
            Self::List => "map",
            Self::SortBy => "sortBy",
            Self::Map => "transformMap",
            Self::Entries => "transformMapEntry",
        }
    }
}

#[derive(Debug)]
pub(crate) struct Call {
    pub(crate) name: &'static str,
    /// Those that the arguments' static types allow.
    pub(super) overloads: Vec<&'static Function>,
    /// The receiver comes first.
    pub(crate) arguments: Vec<Node>,
    /// The regex argument, when it is a literal.
    pub(super) pattern: Option<CompiledRegex>,
}

impl Call {
    /// The sign of a binary operator.
    pub(crate) fn infix(&self) -> Option<&'static str> {
        match self.name {
            "@in" => Some("in"),
            name => name.strip_prefix('_')?.strip_suffix('_'),
        }
    }

    pub(crate) fn is_method(&self) -> bool {
        self.overloads.iter().any(|function| function.method)
    }
}

/// A node with what is known of it at load.
#[derive(Debug)]
pub(super) struct Typed {
    pub(super) node: Node,
    pub(super) kind: Type,
    /// How deep evaluating it recurses, into lazy variables too.
    pub(super) depth: usize,
}

impl Typed {
    pub(super) fn leaf(node: Node, kind: Type) -> Self {
        Self {
            node,
            kind,
            depth: 1,
        }
    }

    /// Stands in for a variable that did not compile, in a policy that will never run.
    pub(super) fn broken() -> Self {
        Self::leaf(Node::Constant(Value::Null), Type::Dyn)
    }
}
