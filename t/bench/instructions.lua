-- Instructions for each request, counted by callgrind. Unlike times, they hardly depend on the machine's
-- load. They do vary with what LuaJIT happens to compile, so each case is run several times.

local system = require("support.system")
local world = require("support.world")

local WARM_UP, COUNTED, CONNECTIONS = 6400, 12800, 32

local CASES = {
    { title = "Embedded", zone = "", scope = "", store = world.embedded },
    {
        title = "Embedded, each from a new client",
        zone = "key=$args",
        scope = "",
        store = world.embedded,
        new = 100000,
    },
    { title = "Leased", zone = "lease=10s", scope = "" },
    { title = "Waits", zone = "", scope = "" },
    { title = "Waits, and reports", zone = "", scope = "ratelimitly_report t;" },
    { title = "The same with a gradual guard", zone = "", scope = "ratelimitly guard=g; ratelimitly_report t;" },
}

local WRAPPER = [[
#!/bin/sh
[ "$1" = -V ] && exec {{nginx}} -V
exec valgrind -q --tool=callgrind --smc-check=all-non-file --callgrind-out-file={{dir}}/counts {{nginx}} "$@"
]]

local function count(case)
    local dir, binary = world.dir(), system.run("scripts/nginx --which"):match("%S+")
    system.run("chmod +x " .. system.write(dir .. "/nginx", system.fill(WRAPPER, { nginx = binary, dir = dir })))
    local nginx = world.nginx({
        env = "TEST_NGINX_BINARY=" .. dir .. "/nginx",
        main = "master_process off;",
        headers = "",
        directives = world.reach(case.store or world.server())
            .. ("ratelimitly_zone z bucket=ip=$ratelimitly_client rate=4000000000r/s %s;"):format(case.zone)
            .. "ratelimitly_tracker t service=s;"
            .. (case.scope:find("guard") and "ratelimitly_guard g tracker=t threshold=10s;" or "")
            .. ("scope api { ratelimitly zone=z; %s }"):format(case.scope),
        server = 'location /api { access_by_lua_block { rl.access("api") } empty_gif; }',
    })
    local sent, warm_up = 0, case.new or WARM_UP
    local function path()
        sent = sent + 1
        return case.new and "/api?" .. sent or "/api"
    end
    nginx:tally(path, warm_up, CONNECTIONS)
    system.run("callgrind_control --zero " .. nginx.process.pid)
    nginx:tally(path, COUNTED, CONNECTIONS)
    system.run("callgrind_control --dump " .. nginx.process.pid)
    assert(nginx:metric('ratelimitly_requests_total{scope="api",outcome="allowed"}') == warm_up + COUNTED)
    local total = system.read(dir .. "/counts.1"):match("\nsummary: (%d+)")
    local functions = system.run(("callgrind_annotate --inclusive=yes --threshold=100 %s/counts.1"):format(dir))
    local for_top = functions:match("([%d,]+) %b()[^\n]*Engine::count_requests"):gsub(",", "")
    world.clean_up()
    return { all = total / COUNTED, for_top = for_top / total }
end

return function(rounds)
    print("\n| A request | Instructions | Of those, for top |\n|---|---|---|")
    for _, case in ipairs(CASES) do
        local counts = {}
        for round = 1, rounds do
            counts[round] = count(case)
        end
        table.sort(counts, function(a, b)
            return a.all < b.all
        end)
        local median = counts[math.ceil(rounds / 2)]
        local row = "| %s | %.0f (%.0f to %.0f) | %.1f%% |"
        print(row:format(case.title, median.all, counts[1].all, counts[rounds].all, 100 * median.for_top))
    end
end
