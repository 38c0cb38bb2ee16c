package clock

import (
	"fmt"
	"log/slog"
	"testing"
	"time"

	"github.com/berth/berth/appliance/config/configtest"
)

type stopped struct{ now time.Time }

func (c *stopped) Now() time.Time { return c.now }

func (c *stopped) Adjust(by time.Duration, _ bool) error {
	c.now = c.now.Add(by)
	return nil
}

func year(n int) time.Time { return time.Date(n, 1, 1, 0, 0, 0, 0, time.UTC) }
func file(year int) string { return fmt.Sprintf(`{"format":1,"time":"%d-01-01T00:00:00Z"}`, year) }

func TestNewerFileIsLeftAlone(t *testing.T) {
	const newer = `{"format":2,"time":7}`
	path := configtest.Save(t, "clock", newer)
	keeper, err := New(&stopped{}, year(1), slog.New(slog.DiscardHandler))
	configtest.Must(t, err)
	configtest.WantError(t, keeper.Keep(path), "boot the newer image")
	if err := keeper.Save(); err != nil || string(configtest.Load(t, path)) != newer {
		t.Errorf("got %v and the file %s", err, configtest.Load(t, path))
	}
}

func TestFloor(t *testing.T) {
	for _, c := range []struct {
		battery int
		saved   string
		want    int
	}{
		{1970, file(2030), 2030},
		{1970, file(2020), 2025},
		{1970, file(2030)[:25], 2025},
		{2035, file(2030), 2035},
		{2070, file(2030), 2030},
	} {
		clock, path := &stopped{year(c.battery)}, configtest.Save(t, "clock", c.saved)
		keeper, err := New(clock, year(2025), slog.New(slog.DiscardHandler))
		configtest.Must(t, err)
		configtest.Must(t, keeper.Keep(path))
		if saved := string(configtest.Load(t, path)); !clock.now.Equal(year(c.want)) || saved != file(c.want) {
			t.Errorf("%+v: the clock says %s and the file %q", c, clock.now, saved)
		}
	}
}
