-- The bytes of memory that a bucket takes: the size of a zone, over the addresses that it holds
-- before it forgets one.

local faults = require("support.faults")
local system = require("support.system")
local world = require("support.world")

local SIZE, STEP = 4 * 2 ^ 20, 500

-- Each request has a key of its own, as long as an IPv6 address.
local HTTP = [[
    map $request_id $each { "~^(?<start>.{16})" $start; }
    limit_req_zone $each zone=each:4m rate=1r/m;
]]
local SERVER = [[
    location = /stock { limit_req zone=each; empty_gif; }
    location = /stock/first { set $each first; limit_req zone=each; empty_gif; }
]]
local ZONE =
    "ratelimitly_memory 4m; ratelimitly_zone each bucket=$each rate=1r/h; scope each { ratelimitly zone=each; }"

local function fill(nginx, path, count)
    assert(system.run(faults.h2load(nginx, path, count, 100)):find(count .. " 2xx"))
end

local function start()
    return faults.nginx(world.reach(world.embedded) .. ZONE, { http = HTTP, server = SERVER }):allow_log(".")
end

local function ours()
    local nginx, held = start(), -STEP
    repeat
        fill(nginx, "/each", STEP)
        held = held + STEP
    until nginx:metric("ratelimitly_evictions_total") > 0
    return held
end

-- nginx forgets the key that was used longest ago, and asking about a key uses it.
local function stock()
    local fits, too_many = 0, SIZE / 32
    while too_many - fits > STEP do
        local nginx, count = start(), (fits + too_many) / 2
        nginx:get("/stock/first")
        fill(nginx, "/stock", count)
        if nginx:get("/stock/first").status == 503 then
            fits = count
        else
            too_many = count
        end
        world.clean_up()
    end
    return fits
end

return function()
    print("\n| In 4 MB | Buckets | Bytes for each |\n|---|---|---|")
    for _, case in ipairs({ { "limit_req", stock }, { "ratelimitly, embedded", ours } }) do
        local held = case[2]()
        print(("| %s | %d | %.0f |"):format(case[1], held, SIZE / held))
    end
    world.clean_up()
end
