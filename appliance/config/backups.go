package config

import (
	"cmp"
	"fmt"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"time"

	"filippo.io/age"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/berth/berth/appliance/api"
)

const (
	maxSchedules = 16
	defaultKeep  = 7
)

// Backup is a schedule of backups.
type Backup struct {
	// Name is required, and begins the names of its files: 1 to 63 lowercase letters, digits and dashes.
	Name string `json:"name"`
	// Every is required: the time between two backups of a cluster, at least `1s`.
	Every Duration `json:"every"`
	// Keep is how many backups of each cluster stay, from 1 to 10000. Unset, it is 7.
	Keep int `json:"keep"`
	// Clusters names some that the operator made. Unset, it covers all, tenants' too.
	Clusters []string `json:"clusters,omitempty"`
	// Appliance takes [the whole appliance](install.md#back-up-the-appliance) into one file, in place of each cluster into its own.
	Appliance bool `json:"appliance,omitempty"`
	// Recipients are up to 64 age public keys that the files are encrypted to. `s3` needs at least one.
	Recipients []string `json:"recipients,omitempty"`
	// Directory is where the files go. On the image, choose one below `/var/lib/berth`.
	Directory string `json:"directory,omitempty"`
	// S3 is where the files go in place of `directory`. One of the two is required.
	S3 S3 `json:"s3,omitzero"`
}

// DailyBackups are those that each cluster has on the appliance itself. They leave volumes out.
type DailyBackups struct {
	// Keep is how many stay for each cluster, up to 100. `0` takes none.
	Keep int `json:"keep"`
	// Every is the time between two, at least `1s`.
	Every Duration `json:"every"`
	// DiskPercent is the share of the state directory's disk that they may take together, up to 50.
	DiskPercent float64 `json:"diskPercent"`
}

// RestoreOverSSH as Restore.From has the machine wait for `appliance restore`.
const RestoreOverSSH = "ssh"

// Restore names an appliance's backup.
type Restore struct {
	// From is its `https` or `http` URL, or `ssh` to wait until it is sent with `appliance restore --from -`.
	From string `json:"from,omitempty"`
}

func (c *checker) recovery(daily DailyBackups, restore Restore) {
	c.require(daily.Keep >= 0 && daily.Keep <= 100, "dailyBackups.keep", "expected 0 to 100")
	c.require(time.Duration(daily.Every) >= time.Second, "dailyBackups.every", "expected the time between two backups, such as 24h")
	c.require(daily.DiskPercent > 0 && daily.DiskPercent <= 50, "dailyBackups.diskPercent", "expected more than 0 and at most 50")
	if restore.From != "" && restore.From != RestoreOverSSH {
		u, err := url.Parse(restore.From)
		c.require(err == nil && (u.Scheme == "https" || u.Scheme == "http") && u.Host != "", "restore.from", "expected an http or https URL, or ssh")
	}
}

// S3 names a place in a bucket, and the keys to it.
type S3 struct {
	// Endpoint is required: the server's `https` or `http` origin.
	Endpoint string `json:"endpoint,omitempty"`
	// Region is the bucket's. Unset, the server is asked.
	Region string `json:"region,omitempty"`
	// Bucket is required, and must exist.
	Bucket string `json:"bucket,omitempty"`
	// Prefix is what the names in the bucket begin with.
	Prefix string `json:"prefix,omitempty"`
	// AccessKey is the id of the key. It is required without `credentialsFile`.
	AccessKey string `json:"accessKey,omitempty"`
	// SecretKey is its secret, which is kept in `config.json`.
	SecretKey string `json:"secretKey,omitempty"`
	// CredentialsFile has `aws_access_key_id` and `aws_secret_access_key`, and for temporary keys `aws_session_token`,
	// at its top or under `[default]`. It is read for each backup.
	CredentialsFile string `json:"credentialsFile,omitempty"`
	// CAFile holds the authority of the server's certificate. Unset, the system's are trusted.
	CAFile string `json:"caFile,omitempty"`
}

func (c *checker) backups(schedules []Backup) {
	c.require(len(schedules) <= maxSchedules, "backups", "expected at most %d schedules", maxSchedules)
	seen := map[string]bool{}
	for i := range schedules {
		b, at := &schedules[i], fmt.Sprintf("backups[%d]", i)
		c.require(len(validation.IsDNS1123Label(b.Name)) == 0, at+".name", "name the schedule with up to 63 lowercase letters, digits and dashes")
		c.require(!seen[b.Name], at+".name", "%q is listed twice", b.Name)
		seen[b.Name] = true
		c.require(time.Duration(b.Every) >= time.Second, at+".every", "expected the time between two backups, such as 24h")
		b.Keep = cmp.Or(b.Keep, defaultKeep)
		c.require(b.Keep >= 1 && b.Keep <= 10000, at+".keep", "expected 1 to 10000")
		for j, name := range b.Clusters {
			c.add(fmt.Sprintf("%s.clusters[%d]", at, j), api.CheckName(name))
		}
		c.require(!b.Appliance || len(b.Clusters) == 0, at+".clusters", "the appliance's backup has every cluster: remove clusters, or appliance")
		c.recipients(at+".recipients", b.Recipients)
		c.absolute(at+".directory", b.Directory)
		c.require((b.Directory == "") != (b.S3 == S3{}), at, "give either directory or s3")
		if b.S3 != (S3{}) {
			c.require(len(b.Recipients) > 0, at+".recipients", "a backup holds the cluster's keys, so s3 needs an age public key here: `age-keygen` makes one")
			c.s3(at+".s3", &b.S3)
		}
	}
}

// recipients quotes no key, since a secret one may be among them by mistake.
func (c *checker) recipients(at string, keys []string) {
	c.require(len(keys) <= 64, at, "expected at most 64")
	for i, key := range keys {
		_, err := age.ParseRecipients(strings.NewReader(key))
		c.require(err == nil, fmt.Sprintf("%s[%d]", at, i), "expected an age public key, which starts with age1")
	}
	postQuantum := func(key string) bool { return strings.HasPrefix(key, "age1pq1") }
	c.require(!slices.ContainsFunc(keys, func(key string) bool { return postQuantum(key) != postQuantum(keys[0]) }), at,
		"age does not mix post-quantum keys with others: give one kind")
}

func (c *checker) s3(at string, s *S3) {
	s.Endpoint, s.Prefix = strings.TrimRight(s.Endpoint, "/"), strings.Trim(s.Prefix, "/")
	c.webURL(at+".endpoint", s.Endpoint)
	if u, err := url.Parse(s.Endpoint); err == nil {
		c.require(u.Path == "" && u.RawQuery == "", at+".endpoint", "give only the server here, and the rest as bucket and prefix")
	}
	c.require(regexp.MustCompile(`^[a-z0-9][-a-z0-9.]{1,61}[a-z0-9]$`).MatchString(s.Bucket), at+".bucket",
		"expected a bucket's name: 3 to 63 lowercase letters, digits, dots and dashes")
	c.require(regexp.MustCompile(`^[-\w]{0,63}$`).MatchString(s.Region), at+".region", "expected a region such as eu-west-1")
	c.require(len(s.Prefix) <= 512 && !slices.Contains(strings.Split(s.Prefix, "/"), ".."), at+".prefix", "expected up to 512 bytes, with no .. in them")
	inline := s.AccessKey != "" && s.SecretKey != "" && s.CredentialsFile == ""
	c.require(inline || s.AccessKey+s.SecretKey == "" && s.CredentialsFile != "", at, "give either accessKey and secretKey, or credentialsFile")
	c.absolute(at+".credentialsFile", s.CredentialsFile)
	c.absolute(at+".caFile", s.CAFile)
}
