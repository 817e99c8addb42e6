local system = require("support.system")
local world = require("support.world")

local GRANT, DENY, SILENT = "reply()", "reply({ deficits = { 1 } })", ""

-- Starts a responder for each script, oldest first, and an nginx that has discovered them.
local function start(policy, scripts)
    local responders = {}
    for id, script in ipairs(scripts) do
        responders[id] = world.responder({ id = id, script = script })
    end
    local nginx = world.nginx({
        directives = world.reach(responders[1], policy, world.dns({ servers = responders })) .. [[
            ratelimitly_fail close;
            ratelimitly_zone z bucket=z rate=${arg_rate}1r/s;
            ratelimitly_tracker t service=t;
            scope api { ratelimitly zone=z; }
            scope mark { ratelimitly_report t; }
        ]],
    })
    system.await("discovery", function()
        return nginx:get("/status").status == 200
    end)
    return nginx:allow_log("ratelimitly: limited", "ratelimitly: timeout"), responders
end

-- How many copies of the only request each responder has had. A report goes to all of them, after those.
local function copies(nginx, responders)
    nginx:get("/mark")
    local counts, id = {}, nil
    for i, responder in ipairs(responders) do
        responder:received("report", 1)
        local requests = responder:received("request")
        for _, request in ipairs(requests) do
            id = id or request.id
            assert.equal(id, request.id)
        end
        counts[i] = #requests
    end
    return counts
end

local function after(seconds, script)
    return (script:gsub("reply%({?(.-)}?%)", "reply({ delay = " .. seconds .. ", %1 })"))
end

local function on_copy(number, script)
    return ("if count == %d then %s end"):format(number, script)
end

describe("delivery", function()
    after_each(world.clean_up)

    local CUSTOM = "custom unit=%s replays=%d replay_gap=%s final_wait_units=%d completion_delivery=%s"
    for _, case in ipairs({
        {
            "prefers the oldest server, though a younger answers first",
            { after(0.05, DENY), GRANT },
            "429 limited",
            copies = { 1, 1 },
        },
        {
            "takes the oldest reply of the first round, in whatever order they come",
            { SILENT, after(0.05, GRANT), DENY },
            "200 allowed",
            copies = { 2, 1, 1 },
        },
        {
            "keeps a server's first reply when it is doubled",
            { SILENT, DENY .. GRANT },
            "429 limited",
            copies = { 2, 1 },
        },
        { "replays a lost request under its ID", { on_copy(2, GRANT) }, "200 allowed", copies = { 2 } },
        {
            "takes any server's reply to a replay",
            { SILENT, on_copy(2, DENY) },
            "429 limited",
            copies = { 3, 2 },
        },
        { "takes a reply in the final wait", { on_copy(1, after(1.25, GRANT)) }, "200 allowed", copies = { 2 } },
        { "completes delivery to the silent servers", { GRANT, SILENT }, "200 allowed", copies = { 1, 2 } },
        { "gives up after one replay", { SILENT, SILENT }, "429 unavailable", copies = { 2, 2 } },
        {
            "completes nothing under single_round",
            { GRANT, SILENT },
            "200 allowed",
            policy = "single_round unit=2s",
            copies = { 1, 1 },
            ttl_ms = 2000,
        },
        {
            "replays nothing under single_round",
            { SILENT },
            "429 unavailable",
            policy = "single_round unit=500ms",
            copies = { 1 },
            ttl_ms = 500,
        },
        {
            "follows a custom schedule",
            { on_copy(4, GRANT), SILENT },
            "200 allowed",
            policy = CUSTOM:format("100ms", 3, "linear:3:1:4", 5, "off"),
            copies = { 4, 4 },
            ttl_ms = 2000,
        },
    }) do
        it(case[1], function()
            local nginx, responders = start(case.policy, case[2])
            assert.equal(case[3], nginx:result("/api"))
            assert.same(case.copies, copies(nginx, responders))
            assert.equal(case.ttl_ms or 1800, responders[1]:received("request")[1].dedup_ttl_ms)
        end)
    end

    it("gives each request its own reply when replies are doubled and overtake each other", function()
        local nginx = start(nil, {
            [[
                local options = { deficits = { request.resources[1].rate == 11 and 1 or 0 }, delay = count % 7 / 200 }
                reply(options)
                reply(options)
            ]],
        })
        for _ = 1, 3 do
            local connections = {}
            for i = 1, 40 do
                connections[i] = nginx:connect():send("/api?rate=" .. i % 2)
            end
            for i, connection in ipairs(connections) do
                assert.equal(i % 2 == 1 and 429 or 200, connection:receive().status)
                connection:close()
            end
        end
    end)
end)

describe("steering", function()
    after_each(world.clean_up)

    local function ports(responder)
        local seen, count = {}, 0
        for _, request in ipairs(responder:received("request")) do
            if not seen[request.source_port] then
                seen[request.source_port], count = true, count + 1
            end
        end
        return count
    end

    -- Keeps 20 requests in flight: each connection sends its next as soon as it has an answer.
    local function load(nginx, rounds, each_round)
        local connections = {}
        for i = 1, 20 do
            connections[i] = nginx:connect():send("/api")
        end
        for round = 1, rounds do
            for _, connection in ipairs(connections) do
                assert.equal(200, connection:receive().status)
                if round < rounds then
                    connection:send("/api")
                else
                    connection:close()
                end
            end
            if each_round then
                each_round()
            end
        end
    end

    -- With no replay, a reply that is lost shows as a refusal.
    local POLICY = "single_round unit=2s"

    it("leaves the port when a reply asks, and only then, under constant load", function()
        local nginx, responders = start(POLICY, { "reply({ keep_port = count ~= 100, delay = count % 20 / 1000 })" })
        load(nginx, 15)
        assert.equal(2, ports(responders[1]))
    end)

    it("loses no reply and holds few sockets when every reply asks", function()
        local script = "reply({ keep_port = false, delay = count % 20 == 0 and 0.05 or 0 })"
        local nginx, responders = start(POLICY, { script })
        local function sockets()
            return tonumber(
                (system.try(("ls -l /proc/%d/fd 2>/dev/null | grep -c socket:"):format(nginx:workers()[1])))
            )
        end
        local idle, most = sockets(), 0
        load(nginx, 25, function()
            most = math.max(most, sockets())
        end)
        assert.is_true(ports(responders[1]) > 16)
        assert.is_true(idle > 0 and most <= idle + 20 + 8, most)
        system.await("the old ports to close", function()
            return sockets() <= idle
        end)
    end)
end)
