# Each line of $rows has a name, and the median, least and most of what a figure uses of its goal's allowance.
set terminal svg size 1000, 80 + 24 * |$rows| font "sans-serif,13" background "white" noenhanced
set xlabel "Share of the goal's allowance: left of the line meets it"
set xrange [0:*]
set yrange [|$rows| - 0.4:-0.6]
set ytics scale 0
set border 1
set xtics nomirror
unset key
set arrow from 1, graph 0 to 1, graph 1 nohead linecolor "#b91c1c" front
plot $rows using 2:0:(0):2:($0 - 0.35):($0 + 0.35):ytic(1) with boxxyerror fillstyle solid noborder linecolor "#93c5fd", \
	$rows using 2:0:3:4 with xerrorbars pointsize 0 linecolor "#1e3a8a"
