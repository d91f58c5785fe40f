//! The keys of this route.

use super::Route;

pub static ROUTE: Route = Route {
    namespace: "default",
    cluster: &[],
    pool: &[],
    providers: &[],
    check: |_| Vec::new(),
};
