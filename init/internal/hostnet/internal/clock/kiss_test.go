package clock

import (
	"log/slog"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/berth/berth/appliance/config/configtest"
)

// kisser answers every question with a kiss code, and counts them.
func kisser(t *testing.T, code string) (address string, asked *atomic.Int32) {
	conn, err := net.ListenPacket("udp", "127.0.0.1:0")
	configtest.Must(t, err)
	t.Cleanup(func() { conn.Close() })
	asked = new(atomic.Int32)
	go func() {
		for question := make([]byte, 48); ; {
			_, from, err := conn.ReadFrom(question)
			if err != nil {
				return
			}
			asked.Add(1)
			const unsynchronisedServer = 3<<6 | 4<<3 | 4
			answer := append([]byte{unsynchronisedServer}, make([]byte, 47)...)
			copy(answer[12:], code)
			copy(answer[24:], question[40:])
			_, _ = conn.WriteTo(answer, from)
		}
	}()
	return conn.LocalAddr().String(), asked
}

func TestKissOfDeathIsObeyed(t *testing.T) {
	if !configtest.Isolated(t) {
		return
	}
	for code, want := range map[string]int32{"RATE": 1, "DENY": 1, "RSTR": 1, "INIT": 3} {
		refusing, asked := kisser(t, code)
		starting, askedNext := kisser(t, "INIT")
		keeper, err := New(&stopped{year(2030)}, year(2025), slog.New(slog.DiscardHandler))
		configtest.Must(t, err)
		keeper.Use([]string{refusing, starting})
		for range 3 {
			keeper.poll(t.Context())
		}
		_, failure := keeper.Status()
		if asked.Load() != want || askedNext.Load() != 3 || failure == nil {
			t.Errorf("after %s the server was asked %d times and the next %d, with %v", code, asked.Load(), askedNext.Load(), failure)
		} else if want == 1 {
			configtest.WantError(t, failure, code)
		}
	}
}

func TestEachRateAnswerDoublesThePause(t *testing.T) {
	r, now := refusals{}, time.Now()
	for _, pause := range []time.Duration{30 * time.Minute, time.Hour, 2 * time.Hour, 4 * time.Hour, 8 * time.Hour, 8 * time.Hour} {
		r.note("a", "RATE", now)
		if now = now.Add(pause); r.check("a", now.Add(-time.Second)) == nil || r.check("a", now) != nil {
			t.Errorf("the pause is %v, want %v", r["a"].pause, pause)
		}
	}
}
