local faults = require("support.faults")
local http = require("support.http")
local inspect = require("support.inspect")
local system = require("support.system")
local world = require("support.world")

-- A synthetic key that allows any horizon.
local UNCAPPED_KEY =
    "rl-cookie1jggqqqqqqqqqqqqpqgpsgpgxquyqjzstpsxsurcszyfpx9q4zct3sxg6rvwp68slqqqqzqqqqsqqqqqsqqqyqqqqqqqqqqqqcyuuvf"

local function await_draining(pid)
    system.await("the worker to drain", function()
        return (system.read("/proc/" .. pid .. "/cmdline") or "shutting down"):find("shutting down")
    end)
end

describe("an exiting worker", function()
    after_each(world.clean_up)

    it("leaves at worker_shutdown_timeout, without waiting for a silent server", function()
        local responder = world.responder({ script = "" })
        local reach = world.reach(responder, "single_round unit=10m"):gsub("rl%-cookie%w+", UNCAPPED_KEY)
        local nginx = faults.nginx(reach, { main = "worker_shutdown_timeout 300ms;" })
        local connection = nginx:connect():send("/many")
        inspect.await_pending(nginx, 1)
        nginx:reload()
        assert.equal("closed", select(2, connection.tcp:receive()))
    end)

    it("has closed its doorbell by the time that a TERM follows", function()
        for _ = 1, 5 do
            local nginx = faults.nginx(world.reach(world.server()))
            assert.equal("200 allowed", nginx:result("/many"))
            local old = inspect.worker(nginx)
            nginx.process:signal("HUP")
            await_draining(old)
            nginx:stop()
            assert.same({}, nginx:log_lines("open socket"))
        end
    end)

    it("sets no timer, and still decides for a request that calls the library late", function()
        local server = world.server()
        local nginx = faults.nginx(world.reach(server), {
            init_worker = [[
                local timer_at = ngx.timer.at
                ngx.timer.at = function(...)
                    if ngx.worker.exiting() then ngx.log(ngx.ERR, "a timer was set while exiting") end
                    return timer_at(...)
                end
            ]],
        })
        local late = [[
            ngx.log(ngx.WARN, "the late request has begun")
            repeat ngx.sleep(0.01) until ngx.worker.exiting()
            local client = assert(require("resty.ratelimitly.client").new { %s })
            local request = { resources = { { bucket = "b", rate = "1r/h" } } }
            return tostring(client:check(request).allowed) .. " " .. tostring(client:check(request).allowed)
        ]]
        local connection = nginx:connect():send(inspect.script(nginx, late:format(world.reach_fields(server))))
        nginx:await_log("the late request has begun")
        local old = nginx:workers()[1]
        nginx.process:signal("HUP")
        assert.equal("true false", connection:receive().body)
        system.await("the old worker to exit", function()
            return not system.alive(old)
        end)
    end)
end)

describe("a platform", function()
    after_each(world.clean_up)

    it("that replaces ngx.timer.at and keeps native_timer_at, as Kong does, has that one used", function()
        local nginx = faults.nginx(world.reach(world.server()), {
            init = [[
                rawset(_G, "native_timer_at", ngx.timer.at)
                ngx.timer.at = function() error("the slow scheduler was used") end
                rl.configure("ratelimitly.conf")
            ]],
            init_worker = "return",
        })
        assert.same({ ["200 allowed"] = 1, ["429 limited"] = 1 }, (nginx:tally("/one", 2)))
    end)

    it("whose timers start late gets a decision without one, and no complaint", function()
        local nginx = faults.nginx(world.reach(world.server()), {
            init_worker = [[
                local timer_at = ngx.timer.at
                ngx.timer.at = function(delay, ...) return timer_at(delay + 60, ...) end
            ]],
        })
        assert.equal("200 allowed", http.result(nginx:get("/one")))
    end)

    it("whose lua-resty-core has no monotonic_time works", function()
        local nginx = faults.nginx(world.reach(world.server()), {
            init = [[
                require("resty.core.time").monotonic_time = nil
                for name in pairs(package.loaded) do
                    if name:find("^resty%.ratelimitly") and name ~= "resty.ratelimitly.core" then
                        package.loaded[name] = nil
                    end
                end
                rl = require("resty.ratelimitly")
                rl.configure("ratelimitly.conf")
            ]],
        })
        assert.same({ ["200 allowed"] = 1, ["429 limited"] = 1 }, (nginx:tally("/one", 2)))
    end)
end)
