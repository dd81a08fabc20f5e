//! What nginx's manual says about its directives.

use super::*;

fn passing(outer: &str, target: &str) -> String {
    format!(
        "stream {{ upstream a {{ server 192.0.2.11:1; }} upstream b {{ server 192.0.2.12:1; }} {outer}
         server {{ listen 192.0.2.1:80-81; set $cp 192.0.2.11; proxy_pass {target}; }} }}"
    )
}

#[test]
fn variables_that_depend_only_on_the_port_are_filled_in() {
    assert_eq!(
        routes(&passing("", "${cp}:$server_port")),
        ["192.0.2.1:80 > 192.0.2.11:80", "192.0.2.1:81 > 192.0.2.11:81"]
    );
    assert_eq!(
        routes(&passing("map $server_port $to { 80 a; default B; }", "$to")),
        ["192.0.2.1:80 > 192.0.2.11:1", "192.0.2.1:81 > 192.0.2.12:1"]
    );
}

#[test]
fn any_other_choice_of_the_upstream_is_left_out() {
    for (map, name) in [
        ("map $ssl_preread_server_name $to { api a; default b; }", "`$ssl_preread_server_name`"),
        ("map $server_port $to { ~0$ a; default b; }", "`$to`"),
        ("map $to $to { 80 a; }", "`$to`"),
    ] {
        let error = refusal(&passing(map, "$to"));
        assert!(error.contains(name), "{error}");
    }
}

#[test]
fn the_proxy_protocol_is_inherited_and_can_be_turned_off() {
    assert!(refusal(&stream("proxy_protocol on;", "")).contains("PROXY header"));
    assert_eq!(routes(&stream("proxy_protocol on;", "proxy_protocol off;")).len(), 1);
}

#[test]
fn virtual_hosts_on_one_port_are_left_out() {
    let site = |name, to| format!("server {{ server_name {name}; location / {{ {to}; }} }}");
    let text = site("a", "proxy_pass http://192.0.2.11") + &site("b", "root /srv");
    assert!(refusal(&text).contains("would take the clients of line 1 on port 80"));
}

#[test]
fn the_last_method_counts_and_large_weights_keep_their_ratio() {
    let upstream = "upstream c { hash $remote_addr; least_conn; server 192.0.2.11:1 weight=4000; server 192.0.2.12:1 weight=2000; }";
    let service = &convert(&passing(upstream, "c")).0[0];
    assert_eq!(
        (&service["sticky"], &service["algorithm"]),
        (&json!(false), &json!("least-connections"))
    );
    assert_eq!([0, 1].map(|index| &service["backends"][index]["weight"]), ["1000", "500"]);
}
