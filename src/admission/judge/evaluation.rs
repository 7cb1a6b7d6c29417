//! Keeps a costly evaluation off the threads that serve connections.
//!
//! Nearly every evaluation takes less time than handing it to another thread would, and nothing
//! tells the others apart in advance. So each starts where it is, with few steps. One that runs out
//! starts again once its thread has passed its connections on, and its user's turn has come.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use serde_json::Value;
use tokio::runtime::Handle;

use crate::engine::{LookupError, Lookups, Roles, ServiceCall};
use crate::expr::Budget;
use crate::k8s::attributes::UserInfo;
use crate::net::limits::{self, BusyError};

/// About a millisecond, for all of a request's rules together.
const QUICK_STEPS: u64 = 50_000;

pub(crate) fn evaluate<T>(
    user: &UserInfo,
    lookups: &dyn Lookups,
    rules: impl Fn(&dyn Lookups) -> T,
) -> Result<T, BusyError> {
    // Only a command explains, and it would hear each step twice.
    if lookups.explainer().is_some() {
        return Ok(rules(lookups));
    }
    let calls = Calls {
        lookups,
        is_second_run: Cell::new(false),
        answers: RefCell::default(),
    };
    if let Some(outcome) = Budget::within(QUICK_STEPS, || rules(&calls)) {
        return Ok(outcome);
    }
    calls.is_second_run.set(true);
    tokio::task::block_in_place(|| {
        let turn = limits::turn_for_long_evaluation(&user.username);
        let _turn = Handle::current().block_on(turn)?;
        Ok(rules(&calls))
    })
}

type Answer = Result<Value, LookupError>;

/// Gives the second run the answers of the first, so that no call is made twice.
struct Calls<'a> {
    lookups: &'a dyn Lookups,
    is_second_run: Cell<bool>,
    answers: RefCell<Vec<(Call, Answer)>>,
}

#[derive(PartialEq)]
struct Call {
    address: String,
    headers: Vec<(String, String)>,
    body: Option<Value>,
}

impl Calls<'_> {
    fn answer(&self, call: Call, make: impl FnOnce() -> Answer) -> Answer {
        let mut answers = self.answers.borrow_mut();
        if !self.is_second_run.get() {
            let answer = make();
            answers.push((call, answer.clone()));
            return answer;
        }
        match answers.iter().position(|(made, _)| *made == call) {
            Some(index) => answers.remove(index).1,
            None => make(),
        }
    }
}

impl Lookups for Calls<'_> {
    fn namespace(&self, name: &str) -> Result<Arc<Value>, LookupError> {
        self.lookups.namespace(name)
    }

    fn config_map(&self, namespace: &str, name: &str) -> Result<Arc<Value>, LookupError> {
        self.lookups.config_map(namespace, name)
    }

    fn api_call(&self, path: &str, body: Option<&Value>) -> Answer {
        let call = Call {
            address: path.to_owned(),
            headers: Vec::new(),
            body: body.cloned(),
        };
        self.answer(call, || self.lookups.api_call(path, body))
    }

    fn service_call(&self, service: &ServiceCall) -> Answer {
        let call = Call {
            address: service.url.clone(),
            headers: service.headers.clone(),
            body: service.body.clone(),
        };
        self.answer(call, || self.lookups.service_call(service))
    }

    fn roles(&self, user: &UserInfo, namespace: &str) -> Result<Roles, LookupError> {
        self.lookups.roles(user, namespace)
    }
}
