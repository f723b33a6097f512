#!/usr/bin/env bash
# Runs a command beside throwaway servers on loopback: PostgreSQL, Redis and a cluster of three.
#
#   scripts/servers.sh cargo test --workspace --test it -- --ignored shared::
#
# The command gets ONCEWARD_POSTGRES_URL, ONCEWARD_REDIS_URL and ONCEWARD_CLUSTER_URL, and can crash
# and restart a server with `scripts/servers.sh --stop NAME` and `--start NAME`.
# Set REDIS_SERVER to use another program, such as valkey-server.
set -euo pipefail
redis=${REDIS_SERVER:-redis-server}
redis_cli=${redis%-server}-cli
PATH=$(ls -d /usr/lib/postgresql/*/bin 2>/dev/null | sort -V | tail -n 1):$PATH
nodes=(node1 node2 node3)

# PostgreSQL refuses to run as root.
as_postgres() {
    if [ "$(id -u)" = 0 ]; then (cd / && runuser -u postgres -- env PATH="$PATH" "$@"); else "$@"; fi
}

port() { cat "$ONCEWARD_SERVERS/$1.port"; }

# Below the ephemeral range, so that no client takes it during a restart.
pick_port() {
    local port
    while port=$((12000 + RANDOM % 8000)); grep -qsx "$port" "$ONCEWARD_SERVERS"/*.port ||
        (: <"/dev/tcp/127.0.0.1/$port") 2>/dev/null; do :; done
    echo "$port" >"$ONCEWARD_SERVERS/$1.port"
}

wait_until() {
    for _ in $(seq 600); do "$@" && return; sleep 0.05; done
    echo "gave up waiting for: $*" >&2
    return 1
}

says() { "$redis_cli" -p "$(port "$1")" "${@:3}" 2>/dev/null | grep -q "$2"; }
has_ended() { ! grep -qv '^[0-9]* (.*) Z' "/proc/$1/stat" 2>/dev/null; }

start() {
    local dir=$ONCEWARD_SERVERS/$1 cluster=()
    if [ "$1" = postgres ]; then
        as_postgres pg_ctl -s -w -D "$dir" -l "$dir/log" start
        return
    fi
    [ "$1" = redis ] || cluster=(--cluster-enabled yes --cluster-port "$(port "$1.bus")")
    mkdir -p "$dir"
    "$redis" --bind 127.0.0.1 --port "$(port "$1")" --dir "$dir" --save '' --appendonly yes \
        --appendfsync always --auto-aof-rewrite-percentage 0 "${cluster[@]}" \
        --daemonize yes --pidfile "$dir/pid" --logfile "$dir/log" >/dev/null
    wait_until says "$1" PONG ping
}

# As a crash would.
stop() {
    local dir=$ONCEWARD_SERVERS/$1 pid
    if [ "$1" = postgres ]; then
        as_postgres pg_ctl -s -w -D "$dir" -m immediate stop
    else
        pid=$(cat "$dir/pid") && rm "$dir/pid" && kill -9 "$pid" && wait_until has_ended "$pid"
    fi
}

set_up_postgres() {
    local dir=$ONCEWARD_SERVERS/postgres
    mkdir "$dir"
    [ "$(id -u)" != 0 ] || chown postgres "$dir"
    as_postgres initdb -D "$dir" -U onceward -A trust --no-sync >/dev/null
    as_postgres openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 \
        -subj /CN=test -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE \
        -keyout "$dir/server.key" -out "$dir/server.crt" 2>/dev/null
    cat >>"$dir/postgresql.conf" <<CONF
listen_addresses = '127.0.0.1'
port = $(port postgres)
unix_socket_directories = ''
max_connections = 300
ssl = on
CONF
}

case ${1:?give a command to run} in
    --start) start "$2"; exit ;;
    --stop) stop "$2"; exit ;;
esac

ONCEWARD_SERVERS=$(mktemp -d -p /var/tmp onceward-servers.XXXXXX)
export ONCEWARD_SERVERS
chmod 755 "$ONCEWARD_SERVERS"
trap 'for name in postgres redis "${nodes[@]}"; do stop "$name" 2>/dev/null || true; done; rm -rf "$ONCEWARD_SERVERS"' EXIT
for name in postgres redis "${nodes[@]}" "${nodes[@]/%/.bus}"; do pick_port "$name"; done
set_up_postgres
for name in postgres redis "${nodes[@]}"; do start "$name"; done
"$redis_cli" --cluster create $(for name in "${nodes[@]}"; do echo "127.0.0.1:$(port "$name")"; done) --cluster-yes >/dev/null
for name in "${nodes[@]}"; do wait_until says "$name" cluster_state:ok cluster info; done

ONCEWARD_POSTGRES_URL="postgres://onceward@127.0.0.1:$(port postgres)/postgres?sslmode=disable" \
    ONCEWARD_REDIS_URL="redis://127.0.0.1:$(port redis)" \
    ONCEWARD_CLUSTER_URL="redis://127.0.0.1:$(port node1)" \
    "$@"
