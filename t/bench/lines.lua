-- Draws lines as SVG, with a background of its own like the bars of chart.lua.

local WIDTH, HEIGHT, LEFT, TOP, PLOT_WIDTH, PLOT_HEIGHT = 780, 340, 56, 48, 470, 236

local FRAME = [[
<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 %d %d" width="%d"
     font-family="sans-serif" font-size="14" fill="#1f2328">
<title>%s</title>
<rect width="100%%" height="100%%" rx="6" fill="#ffffff"/>
<text x="16" y="28" font-size="16" font-weight="bold">%s</text>
%s
</svg>
]]
local STROKE = '<polyline points="%s" fill="none" stroke="%s" stroke-width="%s" stroke-dasharray="%s"/>'
local TEXT = '<text x="%.0f" y="%.0f" text-anchor="%s">%s</text>'

-- Each line has a `label`, a `colour`, any `dashes`, and `values` from 0 to 1, one for each of `xs`.
return function(title, axis, xs, lines)
    local parts = {}
    local function add(format, ...)
        table.insert(parts, format:format(...))
    end
    local function x_of(x)
        return LEFT + PLOT_WIDTH * x / xs[#xs]
    end
    local function y_of(value)
        return TOP + PLOT_HEIGHT * (1 - value / 1.05)
    end

    for value = 0, 1, 0.25 do
        add(STROKE, ("%d,%.1f %d,%.1f"):format(LEFT, y_of(value), x_of(xs[#xs]), y_of(value)), "#d0d7de", 1, 0)
        add(TEXT, LEFT - 8, y_of(value) + 5, "end", value)
    end
    for _, x in ipairs(xs) do
        add(TEXT, x_of(x), y_of(0) + 20, "middle", x)
    end
    add(TEXT, x_of(xs[#xs] / 2), y_of(0) + 42, "middle", axis)
    for i, line in ipairs(lines) do
        local points, left, y = {}, LEFT + PLOT_WIDTH + 20, TOP + 28 * i
        for j, x in ipairs(xs) do
            points[j] = ("%.1f,%.1f"):format(x_of(x), y_of(line.values[j]))
        end
        add(STROKE, table.concat(points, " "), line.colour, 3, line.dashes or 0)
        add(STROKE, ("%d,%d %d,%d"):format(left, y, left + 28, y), line.colour, 3, line.dashes or 0)
        add(TEXT, left + 36, y + 5, "start", line.label)
    end
    return FRAME:format(WIDTH, HEIGHT, WIDTH, title, title, table.concat(parts, "\n"))
end
