-- What only a fresh nginx can show of the client library. The rest is in t/inside.
local system = require("support.system")
local tablex = require("pl.tablex")
local world = require("support.world")

-- No snippet, and nothing of ours unless a spec adds it.
local CONF = [[
worker_processes 2;
pid nginx.pid;
error_log error.log warn;
events {}
http {
    access_log off;
    {{temp_paths}}
    init_by_lua_block {
        function connect()
            local library = require("resty.ratelimitly.client")
            package.loaded.client = package.loaded.client or assert(library.new { {{reach}} })
            return package.loaded.client
        end
        {{init}}
    }
    {{http}}
    server {
        listen 127.0.0.1:{{port}} reuseport;
        location / {
            content_by_lua_block {
                local decision = assert(connect():check { resources = { { bucket = "b", rate = "10r/h" } } })
                ngx.header["X-Outcome"], ngx.header["X-Worker"] = tostring(decision.allowed), ngx.worker.pid()
            }
        }
    }
}
]]

local function options(peer, init, http)
    return { conf = CONF, values = { reach = world.reach_fields(peer), init = init or "", http = http or "" } }
end

describe("the client library, without the snippet,", function()
    after_each(world.clean_up)

    for when, init in pairs({ ["inside a request"] = "", ["before the fork"] = "connect()" }) do
        it("decides in every worker when it is first required " .. when, function()
            local results, workers = world.nginx(options(world.server(), init)):tally("/", 60, 30)
            assert.same({ ["200 true"] = 10, ["200 false"] = 50 }, results)
            assert.truthy(next(workers, (next(workers))), "one worker served everything")
        end)
    end

    it("goes on serving with a client for each request, few descriptors and a large heap", function()
        local conf = CONF:gsub("worker_processes 2;", "worker_rlimit_nofile 64;"):gsub("package.loaded.client or ", "")
        local init = "package.loaded.ballast = ('x'):rep(50 * 2 ^ 20)"
        local nginx = world.nginx({ conf = conf, values = options(world.server(), init).values })
        nginx:allow_log("worker_connections exceed open file")
        assert.same({ ["200 true"] = 10, ["200 false"] = 1990 }, (nginx:tally("/", 2000, 10)))
    end)

    it("says what embedded and fail local need, if it is first required inside a request", function()
        for _, reach in ipairs({ 'server = "embedded"', world.reach_fields(world.responder()) .. 'fail = "local"' }) do
            local nginx = world.nginx({ conf = CONF, values = { reach = reach, init = "", http = "" } })
            assert.equal(500, nginx:get("/").status)
            nginx:await_log("needs host memory: require this package in init_by_lua, or add .*ratelimitly%-http%.conf")
        end
    end)

    for when, case in pairs({
        ["before the fork"] = { init = "connect()" },
        ["inside a request, with the snippet after all"] = { http = "include ratelimitly-http.conf;" },
    }) do
        it("holds an embedded limit through a reload and a kill, when it is first required " .. when, function()
            local nginx = world.nginx(options(world.embedded, case.init, case.http)):allow_log("signal 9")
            assert.same({ ["200 true"] = 6 }, (nginx:tally("/", 6, 6)))
            local old = nginx:workers()
            nginx.process:signal("HUP")
            system.await_exit(old)
            assert.same({ ["200 true"] = 4, ["200 false"] = 26 }, (nginx:tally("/", 30, 30)))
            old = nginx:workers()
            tablex.foreachi(old, function(pid)
                system.signal(pid, "KILL")
            end)
            system.await_exit(old)
            assert.same({ ["200 false"] = 30 }, (nginx:tally("/", 30, 30)))
        end)
    end

    for _, signal in ipairs({ "QUIT", "TERM" }) do
        it("reports from init_worker, and from exit_worker after " .. signal, function()
            local responder = world.responder()
            local http = [[
                init_worker_by_lua_block { assert(connect():report({ service = "s" }, 1)) }
                exit_worker_by_lua_block { assert(connect():report({ service = "s" }, 2)) }
            ]]
            local nginx = world.nginx(options(responder, "", http))
            responder:received("report", 2)
            nginx.process:signal(signal)
            nginx.process:wait()
            assert.equal(2, responder:received("report", 4)[4].samples[1].observed_ms)
        end)
    end

    for call, message in pairs({
        ["check({})"] = "must yield, which the init phase does not allow",
        ['report({ service = "s" }, 1)'] = "works only in a worker",
    }) do
        it("refuses " .. call .. " in the master", function()
            assert.matches(message, world.nginx_refusal(options(world.responder(), "connect():" .. call)))
        end)
    end
end)
