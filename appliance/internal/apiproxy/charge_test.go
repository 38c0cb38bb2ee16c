//go:build linux

package apiproxy

import (
	"bytes"
	"io"
	"net/http"
	"net/http/httptest"
	"testing"
	"testing/synctest"
	"time"

	"github.com/berth/berth/components/fairshare"
)

// The clock is synctest's, so only waits take time.
func TestLargeBodiesKeepToTheShareAndSmallOnesPass(t *testing.T) {
	const large = 64 << 20
	for name, c := range map[string]struct {
		sent, answered int
		alone, waits   bool
	}{
		"small":               {sent: 1 << 10, answered: 1 << 10},
		"a large request":     {sent: large, waits: true},
		"a large answer":      {answered: large, waits: true},
		"with no one to harm": {sent: large, answered: large, alone: true},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				host := fairshare.NewHost(fairshare.Options{Processors: 2, Limit: func() float64 { return 1 }, Waited: func(time.Duration) {}})
				if !c.alone {
					host.NewAccount().Admit(t.Context(), 0)
				}
				in, client, began := httptest.NewRequest(http.MethodPut, "/", bytes.NewReader(make([]byte, c.sent))), httptest.NewRecorder(), time.Now()
				w, settle := charge(host.NewAccount(), client, in, false)
				sent := must(io.Copy(io.Discard, in.Body))
				must(io.Copy(w, io.LimitReader(bytes.NewReader(make([]byte, c.answered)), large)))
				settle()
				if int(sent) != c.sent || client.Body.Len() != c.answered {
					t.Errorf("%d bytes are sent and %d answered, want %d and %d", sent, client.Body.Len(), c.sent, c.answered)
				}
				if waited := time.Since(began); waited > 0 != c.waits {
					t.Errorf("it waits for %s, want a wait: %t", waited, c.waits)
				}
			})
		})
	}
}

func TestAListEndsInTimeWhileControllersUseUpTheShare(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		host := fairshare.NewHost(fairshare.Options{Processors: 2, Limit: func() float64 { return 1 }, Waited: func(time.Duration) {}})
		busy, neighbour, began := host.NewAccount(), host.NewAccount(), time.Now()
		w, settle := charge(busy, httptest.NewRecorder(), httptest.NewRequest(http.MethodGet, "/", nil), false)
		for range 100 {
			neighbour.Admit(t.Context(), 0)
			busy.Charge(time.Hour)
			must(w.Write(make([]byte, 256<<10)))
		}
		settle()
		if took := time.Since(began); took < requestPatience || took > requestPatience+bodyPatience {
			t.Errorf("it takes %s, want %s", took, requestPatience)
		}
	})
}
