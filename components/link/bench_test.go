package link

import (
	"io"
	"slices"
	"testing"
	"time"
)

// BenchmarkStream sends one stream from a node to its appliance. Both ends and the relay share the machine's cores.
func BenchmarkStream(b *testing.B) {
	for _, r := range routes() {
		b.Run(r.name, func(b *testing.B) {
			node, appliance := r.connect(b)
			near, far := streams(b, node, appliance)()
			go func() { _ = flood(near) }()
			data := make([]byte, chunk)
			b.SetBytes(chunk)
			for b.Loop() {
				if _, err := io.ReadFull(far, data); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}

// BenchmarkBesideBusyStreams times the round trip of a small message, while four other streams fill the same connection.
// Queues show only on a slow interface, and after a minute, since yamux sizes its windows by a round trip that it takes every 30 s.
func BenchmarkBesideBusyStreams(b *testing.B) {
	for _, r := range routes() {
		b.Run(r.name, func(b *testing.B) {
			node, appliance := r.connect(b)
			next := streams(b, node, appliance)
			near, far := next()
			go func() { _, _ = io.Copy(far, far) }()
			for range 4 {
				from, to := next()
				go func() { _ = flood(from) }()
				go func() { _, _ = io.Copy(io.Discard, to) }()
			}
			time.Sleep(time.Second) // windows and queues grow meanwhile
			var trips []time.Duration
			for message := make([]byte, 100); b.Loop(); {
				start := time.Now()
				_, _ = near.Write(message) // the read fails too
				if _, err := io.ReadFull(near, message); err != nil {
					b.Fatal(err)
				}
				trips = append(trips, time.Since(start))
			}
			slices.Sort(trips)
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(trips[len(trips)/2].Seconds()*1e3, "median-ms")
			b.ReportMetric(trips[len(trips)*99/100].Seconds()*1e3, "p99-ms")
		})
	}
}
