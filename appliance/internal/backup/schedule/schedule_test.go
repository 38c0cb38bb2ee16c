//go:build linux

package schedule

import (
	"context"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/fake"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/backup"
)

// daily runs a schedule over clusters whose volumes are read by a function, and returns a way to see their statuses.
// A cluster without a function has no volume.
func daily(t *testing.T, dir string, clusters map[string]func(context.Context, func(mark byte) error) error) func(string) api.ScheduleStatus {
	builder := fake.NewClientBuilder().WithScheme(api.NewScheme()).WithStatusSubresource(new(api.Cluster))
	for name, read := range clusters {
		c := api.NewCluster(name, "")
		c.UID, c.Status.Instance, c.Status.Appliance = types.UID(name), "first", "here"
		c.Status.Backups.Schedules = map[string]api.ScheduleStatus{"daily": {LastAt: new(metav1.NewTime(time.Now().Add(-48 * time.Hour)))}}
		if read != nil {
			c.Status.Volumes = []api.ClusterVolume{{Name: "data"}}
		}
		builder.WithObjects(c)
	}
	s := &Scheduler{Appliance: "here", Objects: builder.Build(), Log: slog.New(slog.DiscardHandler)}
	s.Open = func(ctx context.Context, c *api.Cluster, _ bool) (*backup.Contents, error) {
		contents := &backup.Contents{Cluster: strings.NewReader("objects"), Close: func() {}}
		if read := clusters[c.Name]; read != nil {
			contents.Disks = []backup.Disk{{Each: func(visit func(int64, []byte) error) error {
				return read(ctx, func(mark byte) error { return visit(0, []byte{mark}) })
			}}}
		}
		return contents, nil
	}
	go s.run(t.Context(), config.Backup{Name: "daily", Every: config.Duration(24 * time.Hour), Keep: 3, Directory: dir})
	return func(name string) api.ScheduleStatus {
		synctest.Wait()
		c := api.NewCluster(name, "")
		if err := s.Objects.Get(t.Context(), client.ObjectKeyFromObject(c), c); err != nil {
			t.Fatal(err)
		}
		return c.Status.Backups.Schedules["daily"]
	}
}

func TestALongBackupEndsOnlyIfItStallsAndDelaysNoOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		status := daily(t, t.TempDir(), map[string]func(context.Context, func(byte) error) error{
			"large": func(_ context.Context, send func(byte) error) (err error) {
				for mark := byte(0); mark < 5 && err == nil; mark++ {
					time.Sleep(time.Hour)
					err = send(mark)
				}
				return err
			},
			"stalled": func(ctx context.Context, _ func(byte) error) error {
				<-ctx.Done()
				return ctx.Err()
			},
			"tiny": nil,
		})
		if tiny := status("tiny"); tiny.Location == "" || status("large").Location != "" {
			t.Errorf("at first the small cluster has %+v", tiny)
		}
		time.Sleep(6 * time.Hour)
		if large, stalled := status("large"), status("stalled"); large.Location == "" || !strings.Contains(stalled.Problem, "no progress") {
			t.Errorf("the large cluster has %+v, and the stalled one %+v", large, stalled)
		}
	})
}

func TestAFailedRemovalPushesOutNoEarlierBackup(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dir, mark := t.TempDir(), byte(0)
		status := daily(t, dir, map[string]func(context.Context, func(byte) error) error{
			"web": func(_ context.Context, send func(byte) error) error { mark++; return send(mark) },
		})
		first := status("web").Location
		if err := os.Remove(filepath.Join(filepath.Dir(first), "daily.chunks", filepath.Base(first)+".list")); err != nil {
			t.Fatal(err)
		}
		time.Sleep(36 * time.Hour)
		last := status("web")
		if _, err := os.Stat(first); err != nil || mark != 2 || last.Problem == "" {
			t.Errorf("after %d backups the status is %+v, and the first gives %v", mark, last, err)
		}
	})
}
