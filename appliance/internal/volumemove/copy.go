package volumemove

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"golang.org/x/sync/errgroup"
	core "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/berth/berth/components/kube"
)

// The scripts run in the volume's directory. Sockets are left out, since only a running program gives one a meaning.
const (
	tarOptions = `--numeric-owner --xattrs --xattrs-include='*' --xattrs-exclude=security.selinux --blocking-factor=128`
	sendScript = `tar --create --format=posix --sparse --warning=no-file-ignored ` + tarOptions + ` --file=- .`
	// receiveScript reads to the end, so that the sender is not left waiting.
	receiveScript = `find . -mindepth 1 -delete && tar --extract --same-owner --same-permissions --read-full-records --warning=no-timestamp ` +
		tarOptions + ` --file=- && cat >/dev/null && sync --file-system .`
	// measureScript prints the KiB that the data takes, and the number of files.
	measureScript = `du --summarize -k . | cut -f 1 && find . -printf . | wc -c`
	// stampScript prints something else after any change, without reading the files.
	stampScript = `find . -printf '%i %C@ %s %p\0' | sort -z | sha256sum`
	// digestScript prints a line for each of aspects.
	digestScript = `find . -type d -printf '%p %y %m %U %G\0' -o -type s -o -printf '%p %y %m %U %G %T@ %l\0' | sort -z | sha256sum &&
		find . ! -type s -printf '%i\n' | sort -u | wc -l &&
		find . -type f -print0 | sort -z | xargs -0 -r sha256sum | sha256sum`
	progressInterval = 10 * time.Second
)

func aspects() []string {
	return []string{"names, owners, modes, times or symbolic links", "hard links", "contents"}
}

// A tarCopier pipes tar from a pod on the source's node, through this process, into a pod that has the staging claim.
type tarCopier struct {
	cluster
	pods    *pods
	journal *journal
	// size is Options.Size.
	size   int64
	reader *shell
	// volume has a verified copy of the source as it was at stamp.
	volume, stamp string
}

func (c *tarCopier) update(ctx context.Context, from source) (_ string, err error) {
	if c.reader == nil {
		c.step("starting a pod on node " + from.node)
		if err := c.takeOver(ctx, from); err != nil {
			return "", err
		}
	}
	stamp, err := c.reader.ask(ctx, stampScript)
	if err != nil {
		return "", fmt.Errorf("list the old volume: %w", err)
	}
	if c.volume == "" || stamp != c.stamp {
		if c.volume, err = c.copy(ctx, from); err != nil {
			return "", err
		}
		c.stamp = stamp
	}
	return c.volume, nil
}

func (c *tarCopier) takeOver(ctx context.Context, from source) (err error) {
	if err = c.journal.save(ctx); err == nil {
		err = c.pods.stopOthers(ctx)
	}
	if err == nil {
		c.reader, err = c.pods.startReader(ctx, from)
	}
	return err
}

func (c *tarCopier) copy(ctx context.Context, from source) (string, error) {
	var kibibytes, files int64
	measured, err := c.reader.ask(ctx, measureScript)
	if err == nil {
		_, err = fmt.Sscan(measured, &kibibytes, &files)
	}
	if err != nil {
		return "", fmt.Errorf("measure the old volume: %w", err)
	}
	size, err := chooseSize(from.request, c.size, kibibytes, files)
	if err != nil {
		return "", err
	}
	c.step(fmt.Sprintf("making a volume of %s for %s in %d files", sizeText(size), sizeText(kibibytes<<10), files))
	volume, err := c.stage(ctx, size)
	if err != nil {
		return "", err
	}
	writer, err := c.pods.startWriter(ctx, from)
	if err != nil {
		return "", err
	}
	// A run that takes over after this ends the pod before it writes itself.
	if err := c.journal.save(ctx); err != nil {
		return "", err
	}
	c.step("copying through node " + writer.node)
	if err := c.transfer(ctx, writer); err != nil {
		return "", err
	}
	c.step("verifying the copy")
	return volume, c.verify(ctx, from)
}

func sizeText(size int64) string { return humanize.IBytes(uint64(size)) }

// chooseSize leaves room for ext4's own needs, and for the data to grow a little. A volume has an inode for each 16 KiB.
func chooseSize(request, chosen, kibibytes, files int64) (int64, error) {
	const mebibyte, most = 1 << 20, 1 << 40
	if kibibytes < 0 || kibibytes > most || files < 0 || files > most {
		return 0, fmt.Errorf("the node says that the volume has %d KiB in %d files, which cannot be", kibibytes, files)
	}
	needed := (max(kibibytes<<10, files<<14)*5/4/mebibyte + 16) * mebibyte
	switch {
	case chosen == 0:
		return max(request, needed), nil
	case chosen < needed:
		return 0, fmt.Errorf("--size is too small for %s in %d files: give at least %dMi", sizeText(kibibytes<<10), files, needed/mebibyte)
	}
	return chosen, nil
}

// stage makes the staging claim, in the place of an earlier run's if that has another size. It returns its volume.
func (c *tarCopier) stage(ctx context.Context, size int64) (volume string, err error) {
	claims, name := c.client.CoreV1().PersistentVolumeClaims(workNamespace), c.pods.staging
	wanted := &core.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: core.PersistentVolumeClaimSpec{
		StorageClassName: new(kube.VolumeClass), AccessModes: []core.PersistentVolumeAccessMode{core.ReadWriteOnce},
		Resources: core.VolumeResourceRequirements{Requests: core.ResourceList{core.ResourceStorage: *resource.NewQuantity(size, resource.BinarySI)}},
	}}
	if _, err := c.client.StorageV1().StorageClasses().Get(ctx, kube.VolumeClass, metav1.GetOptions{}); err != nil {
		return "", fmt.Errorf("look for the class %s, which a cluster gets when a new enough Berth starts it: %w", kube.VolumeClass, err)
	}
	var created types.UID
	err = c.await(ctx, func() (string, error) {
		found, err := claims.Get(ctx, name, metav1.GetOptions{})
		switch {
		case apierrors.IsNotFound(err):
			if found, err = claims.Create(ctx, wanted, metav1.CreateOptions{}); err == nil {
				created = found.UID
			}
		case err != nil:
		case found.DeletionTimestamp != nil:
			return "an earlier staging claim to go", nil
		case found.Status.Phase == core.ClaimBound && found.Spec.Resources.Requests.Storage().Value() == size:
			volume = found.Spec.VolumeName
			return "", nil
		case found.UID != created:
			if err = c.journal.save(ctx); err == nil {
				err = claims.Delete(ctx, name, *metav1.NewPreconditionDeleteOptions(string(found.UID)))
			}
		default:
			if refusal := c.lastWarning(ctx, created); refusal != "" {
				err = errors.New(refusal)
			}
		}
		return "the staging claim to get a volume", err
	})
	if err != nil {
		return "", fmt.Errorf("make a volume of %s (--size sets another size): %w", sizeText(size), err)
	}
	return volume, nil
}

func (c *tarCopier) transfer(ctx context.Context, writer *shell) error {
	archive, sink := io.Pipe()
	both, ctx := errgroup.WithContext(ctx)
	// The first failure is the one that is reported, and ends the other side.
	defer context.AfterFunc(ctx, func() { _ = archive.Close() })()
	both.Go(func() error {
		if err := c.reader.run(ctx, sendScript, nil, &meter{to: sink, step: c.step, shown: time.Now()}); err != nil {
			return fmt.Errorf("read the old volume: %w", err)
		}
		return sink.Close()
	})
	both.Go(func() error {
		err := writer.run(ctx, receiveScript, archive, io.Discard)
		switch {
		case err == nil:
			// It has read everything, unless its connection broke. Then the sender must not wait for it.
			return archive.Close()
		case strings.Contains(err.Error(), "No space left"):
			return errors.New("the new volume is too small for the data: pass a larger --size")
		}
		return fmt.Errorf("write the new volume: %w", err)
	})
	return both.Wait()
}

// verify mounts the volume afresh, so that it reads what the appliance has and not what the node remembers.
func (c *tarCopier) verify(ctx context.Context, from source) error {
	var original, copied string
	both, during := errgroup.WithContext(ctx)
	both.Go(func() (err error) {
		original, err = c.reader.ask(during, digestScript)
		return err
	})
	both.Go(func() error {
		if err := c.pods.stopWriter(during); err != nil {
			return err
		}
		checker, err := c.pods.startWriter(during, from)
		if err == nil {
			copied, err = checker.ask(during, digestScript)
		}
		return err
	})
	if err := both.Wait(); err != nil {
		return fmt.Errorf("verify the copy: %w", err)
	}
	if err := compare(original, copied); err != nil {
		return err
	}
	return c.pods.stopWriter(ctx)
}

func compare(original, copied string) error {
	wanted, got := strings.Split(original, "\n"), strings.Split(copied, "\n")
	for i, aspect := range aspects() {
		if i >= min(len(wanted), len(got)) || wanted[i] == "" || wanted[i] != got[i] {
			return fmt.Errorf("the copy differs from the old volume in its files' %s: make sure that nothing writes to the old one, and try again", aspect)
		}
	}
	return nil
}

// A meter says now and then how much has passed through it.
type meter struct {
	to    io.Writer
	step  func(string)
	total int64
	shown time.Time
}

func (m *meter) Write(data []byte) (int, error) {
	if time.Since(m.shown) > progressInterval {
		m.shown = time.Now()
		m.step("copied " + sizeText(m.total))
	}
	m.total += int64(len(data))
	return m.to.Write(data)
}
