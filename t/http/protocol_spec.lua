-- With `protocol` left out.
local system = require("support.system")
local world = require("support.world")

local SCOPES = [[
    ratelimitly_zone z bucket=b rate=20r/h;
    ratelimitly_tracker t service=s$arg_service min_sample_threshold=2;
    ratelimitly_guard g tracker=t threshold=20ms;
    scope api { ratelimitly zone=z guard=g; }
    scope slow { ratelimitly_report t; }
]]

local SLOW = [[location /slow { access_by_lua_block { rl.access("slow") } content_by_lua_block { ngx.sleep(0.03) } }]]

local function serve(peer, options)
    options = options or {}
    options.directives = world.reach(peer, "standard unit=200ms"):gsub("ratelimitly_protocol %d;", "") .. SCOPES
    options.server = options.server
        or SLOW .. require("support.nginx").BY_NAME:gsub("%(%?<scope>\\w%+%)", "(?<scope>api)")
    return world.nginx(options):allow_log("ratelimitly: limited", "ratelimitly: shed")
end

describe("with no protocol set,", function()
    after_each(world.clean_up)

    it("a server of protocol 2 decides every request from the first, in each worker and after a reload", function()
        local nginx = serve(world.server({ protocol = 2 }), { workers = 4 })
        assert.same({ ["200 allowed"] = 16 }, (nginx:tally("/api", 16, 16)))
        nginx:await_log("protocol: the servers answer only protocol 2")
        nginx:reload()
        assert.same({ ["200 allowed"] = 4, ["429 limited"] = 60 }, (nginx:tally("/api", 64, 64)))
    end)

    it("a server of protocol 1 gets what it would get with protocol 1, and nothing more", function()
        local responder = world.responder({ protocol = 1 })
        assert.same({ ["200 allowed"] = 3 }, (serve(responder):tally("/api", 3)))
        assert.same({ 3, 0 }, { #responder:received("request"), #responder:received("junk") })
    end)

    it("a host that only reports has the guards of a host with protocol 2 shed", function()
        local server = world.server({ protocol = 2 })
        local reporter = serve(server):allow_log("ratelimitly: protocol")
        local guarded = world.nginx({ directives = world.reach(server) .. SCOPES:gsub("zone=z ", "") })
        guarded:allow_log("ratelimitly: shed")
        system.await("the guard to fail", function()
            reporter:get("/slow")
            return guarded:result("/api") == "429 shed"
        end)
    end)

    it("a server that is replaced by one of the other protocol is followed, either way", function()
        local server = world.server({ protocol = 1 })
        local nginx = serve(server):allow_log("ratelimitly: protocol", "ratelimitly: timeout")
        assert.equal("200 allowed", nginx:result("/api"))
        for _, protocol in ipairs({ 2, 1 }) do
            server:stop()
            server = world.server({ protocol = protocol, port = server.port })
            nginx:await_result("/api", "200 allowed")
        end
    end)

    it("the library's guards are decided too", function()
        local server = world.server({ protocol = 2 })
        local handler = [[location / { content_by_lua_block {
            local client = assert(require("resty.ratelimitly.client").new { %s })
            ngx.print(assert(client:check { guards = { { service = "s", threshold = "1s" } } }).outcome)
        } }]]
        local nginx = serve(server, { server = handler:format((world.reach_fields(server):gsub("protocol = 2,", ""))) })
        assert.equal("allowed", nginx:allow_log("ratelimitly: protocol"):get("/").body)
    end)
end)
