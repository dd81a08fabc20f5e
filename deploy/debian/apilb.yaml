# apilb's config. `apilb import` writes one from HAProxy's or nginx's, and `apilb check` validates it.
#
# services:
#   - name: api
#     frontends: [192.0.2.100:6443]
#     backends: [192.0.2.11:6443, 192.0.2.12:6443, 192.0.2.13:6443]
#     # The host's firewall does not apply to a frontend.
#     allow: [192.0.2.0/24]
services: []
