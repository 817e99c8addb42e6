-- What the gateways keep their configuration in, on loopback.

local http = require("support.http")
local system = require("support.system")
local world = require("support.world")

local _M = {}

-- Has `port`, and `sql(text)`, which runs in the database `postgres`.
function _M.postgres()
    local dir, port = world.dir(), system.free_port()
    local bin = system.run("pg_config --bindir"):match("[^\n]+")
    -- It refuses to run as root.
    local as_user = system.run("id -u") == "0\n" and "setpriv --reuid nobody --regid 65534 --clear-groups " or ""
    system.run(("chmod 777 %s && cd %s && %s%s/initdb -N -U kong -A trust data"):format(dir, dir, as_user, bin))
    local start = "%s%s/postgres -F -D %s/data -h 127.0.0.1 -p %d -k ''"
    local process = world.spawn(start:format(as_user, bin, dir, port))
    system.await("Postgres", function()
        return process:output():find("ready to accept")
    end)
    local function sql(text)
        return system.run(
            ("%s/psql -Xt -h 127.0.0.1 -p %d -U kong postgres -c %s"):format(bin, port, system.quote(text))
        )
    end
    return { port = port, sql = sql }
end

-- Returns its URL.
function _M.etcd()
    local port, peers = system.free_port(), "http://127.0.0.1:" .. system.free_port()
    local url = "http://127.0.0.1:" .. port
    local start = "etcd --data-dir {{dir}}/data --listen-client-urls {{url}} --advertise-client-urls {{url}} "
        .. "--listen-peer-urls {{peers}} --initial-advertise-peer-urls {{peers}} --initial-cluster default={{peers}}"
    world.spawn(system.fill(start, { dir = world.dir(), url = url, peers = peers }))
    system.await("etcd", function()
        local connection = http.connect(port)
        local is_healthy = connection and connection:get("/health").status == 200
        return connection and not connection:close() and is_healthy
    end)
    return url
end

return _M
