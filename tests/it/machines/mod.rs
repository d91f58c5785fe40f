//! `kbuild machines` on a real API server. The tests play the controllers' part.

mod apply;
mod kubeconfig;
mod plan;
mod refusals;
mod remove;
mod site;
mod takeover;
mod user_data;
mod wait;

use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::api_server::ApiServer;

/// A server takes long to start, so its scenarios share it, each in a namespace of its own.
fn on_one_server(scenarios: &[fn(&ApiServer)]) {
    if let Some(api) = ApiServer::start() {
        let fails = |it: &&fn(&ApiServer)| catch_unwind(AssertUnwindSafe(|| it(&api))).is_err();
        assert_eq!(scenarios.iter().filter(fails).count(), 0, "some failed");
    }
}

#[test]
#[ignore = "needs tests/run"]
fn apply_wait_and_destroy() {
    on_one_server(&[
        apply::a_second_run_writes_nothing_and_an_image_reaches_only_its_pool,
        wait::it_names_what_is_left,
        remove::destroy_leaves_other_owners_alone,
    ]);
}

mod full {
    use super::*;

    #[test]
    #[ignore = "needs tests/run"]
    fn applying() {
        on_one_server(&[
            apply::only_what_differs_is_sent_and_other_managers_are_named,
            apply::an_autoscaler_keeps_its_count,
            plan::it_shows_what_is_replaced,
            apply::what_a_webhook_rewrites_is_no_change,
            apply::an_autoscaler_wins_a_race,
            apply::a_template_stays_while_anything_may_need_it,
            apply::a_dropped_pool_goes_but_never_the_control_plane,
            apply::etcd_keeps_its_endpoints_and_gets_its_extension,
            apply::a_secret_is_compared_and_never_shown,
            user_data::it_follows_its_groups_revision,
        ]);
    }

    #[test]
    #[ignore = "needs tests/run"]
    fn waiting_and_removing() {
        on_one_server(&[
            wait::it_waits_for_cluster_apis_providers,
            remove::a_cluster_goes_in_stages,
            remove::a_pool_goes_alone,
            remove::a_worker_is_detached_and_deleted,
            remove::etcd_keeps_its_quorum,
            kubeconfig::every_way_to_log_in_works,
            kubeconfig::kbuilds_own_control_plane_is_reached_over_ssh,
        ]);
    }

    #[test]
    #[ignore = "needs tests/run"]
    fn taking_over() {
        on_one_server(&[
            takeover::a_field_leaves_an_object_that_kubectl_made,
            takeover::a_control_plane_is_not_left_with_two_tools_flags,
            takeover::a_guessed_patch_number_downgrades_nothing,
            takeover::a_new_selector_must_not_strand_machines,
            takeover::a_file_that_somebody_added_later_is_not_shown,
            takeover::destroy_spares_a_control_plane_that_is_not_the_specs,
        ]);
    }

    #[test]
    #[ignore = "needs tests/run"]
    fn refusals() {
        if let Some(mut api) = ApiServer::bare() {
            refusals::missing_crds_are_named(&api);
            refusals::denied_rights_are_named(&api);
            refusals::what_the_server_would_refuse_is_named(&api);
            refusals::another_clusters_object_is_refused(&api);
            refusals::an_unserved_version_is_named(&api);
            wait::it_outlasts_a_restart(&mut api);
        }
    }
}
