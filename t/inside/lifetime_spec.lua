local ffi = require("ffi")
local inside = require("support.inside")
local lfs = require("lfs")
local library = require("resty.ratelimitly.client")

-- glibc's count of what is allocated. Unlike the resident size, it falls when memory is freed.
ffi.cdef([[
    struct mallinfo2 { size_t arena, ordblks, smblks, hblks, hblkhd, usmblks, fsmblks, uordblks, fordblks, keepcost; };
    struct mallinfo2 mallinfo2(void);
]])

local function entries(folder)
    local count = 0
    for _ in lfs.dir(folder) do
        count = count + 1
    end
    return count
end

local function held()
    collectgarbage()
    collectgarbage()
    local heap = ffi.C.mallinfo2()
    return {
        descriptors = entries("/proc/self/fd"),
        threads = entries("/proc/self/task"),
        bytes = tonumber(heap.uordblks + heap.hblkhd) + collectgarbage("count") * 1024,
    }
end

local function one(bucket, label)
    return { resources = { { bucket = bucket or inside.fresh_name(), rate = "1r/h" } }, label = label }
end

describe("a client's lifetime:", function()
    it("clients with different keys share one thread, and keep their own counts", function()
        local request, clients = one(), {}
        for i, peer in ipairs({ "server", "other" }) do
            clients[i] = assert(library.new(inside.settings(peer)))
            assert.is_true(clients[i]:check(request).allowed)
        end
        assert.is_true(assert(library.new(inside.settings("responder"))):check(request).allowed)
        for _, client in ipairs(clients) do
            assert.is_false(client:check(request).allowed)
        end
        -- ".", "..", nginx's thread and ours.
        assert.equal(4, held().threads)
    end)

    it("making one opens nothing", function()
        local before, clients = held(), {}
        for i = 1, 20 do
            clients[i] = assert(library.new(inside.discovery()))
        end
        assert.is_true(held().descriptors <= before.descriptors, #clients .. " clients opened descriptors")
    end)

    for name, closes in pairs({ closed = true, ["never closed"] = false }) do
        it("clients that are made for each request and " .. name .. " share a socket and their credit", function()
            local request = { resources = { { bucket = inside.fresh_name(), rate = "5r/h", credit = 5 } } }
            local before, clients, allowed = held(), {}, 0
            for i = 1, 200 do
                clients[i] = assert(library.new(inside.settings("server")))
                allowed = allowed + (clients[i]:check(request).allowed and 1 or 0)
                if closes then
                    clients[i]:close()
                end
            end
            assert.is_true(allowed >= 5 and allowed <= 5 + 5, allowed .. " passed")
            assert.is_true(held().descriptors <= before.descriptors + 8, #clients .. " clients opened descriptors")
        end)
    end

    it("clients that all differ keep few sockets once they are closed, though they owe", function()
        local before = held()
        for i = 1, 200 do
            local client = assert(library.new(inside.settings("server", { policy = { unit = 400 + i .. "ms" } })))
            assert(client:charge({ resources = { { bucket = "owing", rate = "1r/h", tokens = 5 } } }))
            ngx.sleep(0.001)
            client:close()
        end
        inside.await("the sockets to close", function()
            return held().descriptors <= before.descriptors + 24
        end)
    end)

    it("a request in flight gets its decision though its client is closed and collected", function()
        local client = assert(library.new(inside.settings("responder")))
        local thread = ngx.thread.spawn(client.check, client, one(nil, "slow"))
        client:close()
        collectgarbage()
        assert.is_true(select(2, ngx.thread.wait(thread)).allowed)
    end)

    it("a caller that is killed while it waits leaves no answer for the next", function()
        local client = assert(library.new(inside.settings("responder")))
        for _ = 1, 20 do
            ngx.thread.kill(ngx.thread.spawn(client.check, client, one(nil, "usage")))
            collectgarbage("step")
            assert.equal(1, client:check(one()).resources[1].used)
        end
    end)

    it("a collector that never rests takes nothing that is in use", function()
        local pause, multiplier = collectgarbage("setpause", 0), collectgarbage("setstepmul", 2000)
        finally(function()
            collectgarbage("setpause", pause)
            collectgarbage("setstepmul", multiplier)
        end)
        local threads = {}
        for i = 1, 50 do
            threads[i] = ngx.thread.spawn(function()
                return assert(library.new(inside.settings("server"))):check(one())
            end)
            collectgarbage()
        end
        for _, thread in ipairs(threads) do
            assert.is_true(select(2, ngx.thread.wait(thread)).allowed)
        end
    end)

    for name, case in pairs({
        closed = { inside.settings("server"), close = true },
        ["closed after discovery"] = { inside.discovery(), close = true },
        ["left to the collector"] = { inside.settings("server") },
    }) do
        it("a thousand that are " .. name .. " leave no descriptor, thread or memory", function()
            local function churn(count)
                for i = 1, count do
                    local client = assert(library.new(case[1]))
                    assert(client:check(one("churn")))
                    assert(client:report({ service = "churn" }, 1))
                    if case.close then
                        client:close()
                    elseif i % 100 == 0 then
                        collectgarbage()
                    end
                end
            end
            -- Pools and tables grow to their working size first.
            local idle = held()
            local function settled()
                return held().descriptors <= idle.descriptors + (idle.threads < 4 and 8 or 0)
            end
            churn(300)
            inside.await("the first sockets to close", settled)
            local before = held()
            churn(1000)
            inside.await("every socket to close", function()
                return held().descriptors <= before.descriptors
            end)
            local after = held()
            assert.equal(before.threads, after.threads)
            -- One client is several kilobytes.
            assert.is_true(after.bytes - before.bytes < 100 * 1000, after.bytes - before.bytes .. " bytes were kept")
        end)
    end
end)
