#!/bin/bash
# Has keepalived hold $ADDRESS on one of $HOLDERS whose API server is ready.
set -euo pipefail

interface_of() { ip -oneline address show to "$1" | { read -r _ name _ && echo "$name"; }; }

hold() {
  local interface peer peers=() run=$RUNTIME_DIRECTORY
  if ! command -v keepalived >/dev/null; then
    echo "this image has no keepalived; the address is held once kbuild reapply has brought the new one"
    exec sleep infinity
  fi
  interface=$(interface_of "$NODE_IP") || { echo "no interface has $NODE_IP" >&2 && exit 1; }
  for peer in $HOLDERS; do [ "$peer" = "$NODE_IP" ] || peers+=("$peer"); done
  # A new host hears from no peer until they know of it. It knows more of them, so they give way.
  # With no peer keepalived would use multicast, which other clusters hear. Nothing listens at $ADDRESS.
  cat >"$run/keepalived.conf" <<END
global_defs {
  script_user root
  enable_script_security
  vrrp_version 3
  vrrp_garp_master_refresh 60
  max_auto_priority -1
}
vrrp_script api {
  script "/usr/bin/bash $0 check"
  interval 2
  timeout 5
  fall 2
  rise 2
  init_fail
}
vrrp_instance api {
  state BACKUP
  nopreempt
  priority $((100 + ${#peers[@]}))
  interface $interface
  virtual_router_id 107
  advert_int 1
  unicast_src_ip $NODE_IP
  unicast_peer {
$(printf '    %s\n' "${peers[@]:-$ADDRESS}")
  }
  virtual_ipaddress {
    $ADDRESS
  }
  track_script {
    api
  }
}
END
  exec keepalived --dont-fork --vrrp --log-console --no-syslog --use-file "$run/keepalived.conf" \
    --pid "$run/keepalived.pid" --vrrp_pid "$run/vrrp.pid"
}

# A host that was taken out of the cluster hears from no peer, so it must see that for itself.
is_member() {
  local status
  if [ -z "$ETCD_HEALTH_PORT" ]; then
    kubectl get --raw="/api/v1/nodes/$NODE_NAME" >/dev/null
    return
  fi
  exec 3<>"/dev/tcp/127.0.0.1/$ETCD_HEALTH_PORT"
  printf 'GET /health?exclude=NOSPACE HTTP/1.0\r\n\r\n' >&3
  read -r _ status _ <&3
  [ "$status" = 200 ]
}

case $1 in
hold) hold ;;
check)
  is_member
  exec kubectl get --raw=/readyz >/dev/null
  ;;
esac
