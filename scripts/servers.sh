#!/usr/bin/env bash
# Runs a command beside throwaway servers on loopback.
#
#   scripts/servers.sh cargo test --workspace --test it -- --ignored shared::
#
# | name             | server                                   | the command gets its URL as     |
# | postgres         | PostgreSQL, with TLS                     | ONCEWARD_POSTGRES_URL           |
# | pgbouncer        | PgBouncer before it, in transaction mode | ONCEWARD_PGBOUNCER_URL          |
# | redis            | Redis, with TLS on the port of redis.tls | ONCEWARD_REDIS_URL              |
# | node1 to node3   | a Redis Cluster                          | ONCEWARD_CLUSTER_URL            |
# | shard1 to shard6 | another, with a replica of each primary  | ONCEWARD_REPLICATED_CLUSTER_URL |
# | member1 to 3     | a Redis primary with two replicas        |                                 |
# | sentinel1 to 3   | the Sentinels that watch them            | ONCEWARD_SENTINEL_URL           |
# | newer            | a Redis primary, with newer_replica      |                                 |
#
# Each has a file NAME.port in the directory ONCEWARD_SERVERS. The command can crash and restart a
# server with `scripts/servers.sh --stop NAME` and `--start NAME`. `--pair` makes two new PostgreSQL
# servers, primary and its synchronous standby, and `--promote standby` promotes the second.
# Set REDIS_SERVER to use another program, such as valkey-server. The tests of WAITAOF need Redis 7.2:
# if that program is older, set NEWER_REDIS_SERVER to one for newer and newer_replica.
set -euo pipefail
redis=${REDIS_SERVER:-redis-server}
redis_cli=${redis%-server}-cli
PATH=$(ls -d /usr/lib/postgresql/*/bin 2>/dev/null | sort -V | tail -n 1):$PATH:/usr/sbin
nodes=(node{1..3})
shards=(shard{1..6})
members=(member{1..3})
sentinels=(sentinel{1..3})
servers=(postgres pgbouncer redis "${nodes[@]}" "${shards[@]}" "${members[@]}" "${sentinels[@]}" newer newer_replica)

# PostgreSQL and PgBouncer refuse to run as root.
as_postgres() {
    if [ "$(id -u)" = 0 ]; then (cd / && runuser -u postgres -- env PATH="$PATH" "$@"); else "$@"; fi
}

directory_for_postgres() {
    mkdir -m 700 "$1"
    [ "$(id -u)" != 0 ] || chown postgres "$1"
}

port() { cat "$ONCEWARD_SERVERS/$1.port"; }

# Below the ephemeral range, so that no client takes one during a restart. They are adjacent, so
# that two runs which start together seldom pick the same.
next_port=$((12000 + RANDOM % 16000))
pick_port() {
    while ((++next_port)) && (: <"/dev/tcp/127.0.0.1/$next_port") 2>/dev/null; do :; done
    echo "$next_port" >"$ONCEWARD_SERVERS/$1.port"
}

wait_until() {
    for _ in $(seq 600); do "$@" && return; sleep 0.05; done
    echo "gave up waiting for: $*" >&2
    return 1
}

says() { "$redis_cli" -p "$(port "$1")" "${@:3}" 2>/dev/null | grep -q "$2"; }
has_ended() { ! grep -qv '^[0-9]* (.*) Z' "/proc/$1/stat" 2>/dev/null; }
has_standby() {
    psql -h 127.0.0.1 -p "$(port primary)" -U onceward -Atc 'SELECT sync_state FROM pg_stat_replication' postgres |
        grep -qx sync
}

start() {
    local dir=$ONCEWARD_SERVERS/$1 tls=$ONCEWARD_SERVERS/postgres/server program=$redis options
    options=(--save '' --appendonly yes --appendfsync always --auto-aof-rewrite-percentage 0 --repl-diskless-sync-delay 0)
    case $1 in
        postgres | primary | standby) as_postgres pg_ctl -s -w -D "$dir" -l "$dir/log" -o "-p $(port "$1")" start; return ;;
        pgbouncer) as_postgres pgbouncer -q -d "$dir/pgbouncer.ini"; return ;;
        redis) options+=(--tls-port "$(port redis.tls)" --tls-cert-file "$tls.crt" --tls-key-file "$tls.key" --tls-auth-clients no) ;;
        node?) options+=(--cluster-enabled yes --cluster-port "$(port "$1.bus")") ;;
        shard?) options+=(--cluster-enabled yes --cluster-port "$(port "$1.bus")" --cluster-node-timeout 3000) ;;
        newer) program=${NEWER_REDIS_SERVER:-$redis} ;;
        newer_replica) program=${NEWER_REDIS_SERVER:-$redis} options+=(--replicaof 127.0.0.1 "$(port newer)") ;;
        sentinel?) options=(--sentinel) ;;
    esac
    mkdir -p "$dir"
    # A failover writes each server's new role into this file.
    touch "$dir/conf"
    "$program" "$dir/conf" "${options[@]}" --bind 127.0.0.1 --port "$(port "$1")" --dir "$dir" \
        --daemonize yes --pidfile "$dir/pid" --logfile "$dir/log" >/dev/null
    wait_until says "$1" PONG ping
}

# As a crash would.
stop() {
    local dir=$ONCEWARD_SERVERS/$1 pid
    case $1 in
        postgres | primary | standby) as_postgres pg_ctl -s -w -D "$dir" -m immediate stop ;;
        *) pid=$(cat "$dir/pid") && rm "$dir/pid" && kill -9 "$pid" && wait_until has_ended "$pid" ;;
    esac
}

set_up_postgres() {
    local dir=$ONCEWARD_SERVERS/$1
    directory_for_postgres "$dir"
    as_postgres initdb -D "$dir" -U onceward -A trust --no-sync >/dev/null
    as_postgres openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 \
        -subj /CN=onceward -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE \
        -keyout "$dir/server.key" -out "$dir/server.crt" 2>/dev/null
    cat >>"$dir/postgresql.conf" <<CONF
listen_addresses = '127.0.0.1'
unix_socket_directories = '$ONCEWARD_SERVERS/sockets'
max_connections = 300
ssl = on
CONF
}

set_up_pgbouncer() {
    local dir=$ONCEWARD_SERVERS/pgbouncer
    directory_for_postgres "$dir"
    cat >"$dir/pgbouncer.ini" <<CONF
[databases]
postgres = host=127.0.0.1 port=$(port postgres) user=onceward
; Every client of this one shares one connection to the server.
single = host=127.0.0.1 port=$(port postgres) user=onceward dbname=postgres pool_size=1
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = $(port pgbouncer)
unix_socket_dir =
auth_type = any
pool_mode = transaction
default_pool_size = 12
max_client_conn = 300
; sqlx sends it.
ignore_startup_parameters = extra_float_digits
server_tls_sslmode = disable
pidfile = $dir/pid
logfile = $dir/log
CONF
}

set_up_sentinels() {
    for name in "${members[@]}" "${sentinels[@]}"; do mkdir "$ONCEWARD_SERVERS/$name"; done
    for name in "${members[@]:1}"; do echo "replicaof 127.0.0.1 $(port member1)" >"$ONCEWARD_SERVERS/$name/conf"; done
    for name in "${sentinels[@]}"; do
        {
            echo "sentinel monitor keys 127.0.0.1 $(port member1) 2"
            echo "sentinel down-after-milliseconds keys 3000"
            echo "sentinel failover-timeout keys 5000"
            for replica in "${members[@]:1}"; do echo "sentinel known-replica keys 127.0.0.1 $(port "$replica")"; done
        } >"$ONCEWARD_SERVERS/$name/conf"
    done
}

make_pair() {
    for name in primary standby; do
        stop "$name" 2>/dev/null || true
        rm -rf "${ONCEWARD_SERVERS:?}/$name"
    done
    set_up_postgres primary
    # Not in the configuration file, which the standby copies and keeps after its promotion.
    local dir=$ONCEWARD_SERVERS/primary
    as_postgres pg_ctl -s -w -D "$dir" -l "$dir/log" -o "-p $(port primary) -c synchronous_standby_names='*'" start
    directory_for_postgres "$ONCEWARD_SERVERS/standby"
    as_postgres pg_basebackup -h 127.0.0.1 -p "$(port primary)" -U onceward -D "$ONCEWARD_SERVERS/standby" -R -c fast --no-sync
    start standby
    wait_until has_standby
}

case ${1:?give a command to run} in
    --start) start "$2"; exit ;;
    --stop) stop "$2"; exit ;;
    --pair) make_pair; exit ;;
    --promote) as_postgres pg_ctl -s -w -D "$ONCEWARD_SERVERS/$2" promote; exit ;;
esac

ONCEWARD_SERVERS=$(mktemp -d -p /var/tmp onceward-servers.XXXXXX)
export ONCEWARD_SERVERS
chmod 755 "$ONCEWARD_SERVERS"
trap 'for name in "${servers[@]}" primary standby; do stop "$name" 2>/dev/null || true; done; rm -rf "$ONCEWARD_SERVERS"' EXIT
for name in "${servers[@]}" primary standby redis.tls "${nodes[@]/%/.bus}" "${shards[@]/%/.bus}"; do pick_port "$name"; done
directory_for_postgres "$ONCEWARD_SERVERS/sockets"
set_up_postgres postgres
set_up_pgbouncer
set_up_sentinels
for name in "${servers[@]}"; do start "$name"; done
addresses() { for name in "$@"; do echo "127.0.0.1:$(port "$name")"; done; }
timeout 60 "$redis_cli" --cluster create $(addresses "${nodes[@]}") --cluster-yes >/dev/null
timeout 60 "$redis_cli" --cluster create $(addresses "${shards[@]}") --cluster-replicas 1 --cluster-yes >/dev/null
for name in "${nodes[@]}" "${shards[@]}"; do wait_until says "$name" cluster_state:ok cluster info; done
for name in "${members[@]:1}" "${shards[@]:3}" newer_replica; do
    wait_until says "$name" master_link_status:up info replication
done

ONCEWARD_POSTGRES_URL="postgres://onceward@$(addresses postgres)/postgres?sslmode=disable" \
    ONCEWARD_PGBOUNCER_URL="postgres://onceward@$(addresses pgbouncer)/postgres?sslmode=disable" \
    ONCEWARD_REDIS_URL="redis://$(addresses redis)" \
    ONCEWARD_CLUSTER_URL="redis://$(addresses node1)" \
    ONCEWARD_REPLICATED_CLUSTER_URL="redis://$(addresses shard1)" \
    ONCEWARD_SENTINEL_URL="redis+sentinel://$(addresses "${sentinels[@]}" | paste -sd,)/keys" \
    "$@"
