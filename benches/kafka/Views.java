import java.time.Duration;
import java.util.*;
import java.util.concurrent.CountDownLatch;
import java.util.function.ObjLongConsumer;
import org.apache.kafka.clients.admin.*;
import org.apache.kafka.clients.consumer.*;
import org.apache.kafka.clients.producer.*;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.*;
import org.apache.kafka.streams.*;
import org.apache.kafka.streams.kstream.*;

/** The Java side of windowed_count.py: Views SERVERS RECORDS (load | streams STORE | check TOPIC). */
public class Views {
    static final int PAGES = 10_000, PARTITIONS = 4;
    static final long START = 1_767_225_600_000L, WINDOW_MS = 60_000;
    static String servers;
    static long records;

    /** The same pages and times at each call, ten to the millisecond. */
    static void generate(ObjLongConsumer<String> take) {
        var random = new SplittableRandom(1);
        for (long n = 0; n < records; n++) take.accept("page-" + random.nextInt(PAGES), START + n / 10);
    }

    static Admin admin() {
        return Admin.create(Map.of("bootstrap.servers", servers));
    }

    static void load() throws Exception {
        try (var admin = admin()) {
            for (var name : List.of("views", "tidegate", "rocksDB", "in_memory")) {
                var topic = new NewTopic(name, PARTITIONS, (short) 1).configs(Map.of("retention.ms", "-1"));
                admin.createTopics(List.of(topic)).all().get();
            }
        }
        Map<String, Object> settings = Map.of("bootstrap.servers", servers, "batch.size", 1 << 17, "linger.ms", 50);
        try (var producer = new KafkaProducer<>(settings, new StringSerializer(), new StringSerializer())) {
            generate((page, time) -> {
                var value = "{\"page\":\"" + page + "\",\"visitor\":" + time % 99_991 + ",\"ts\":" + time + "}";
                producer.send(new ProducerRecord<>("views", null, time, page, value));
            });
        }
    }

    /** Prints the seconds from when its tasks run until it has committed all its input. */
    static void streams(String store) throws Exception {
        var builder = new StreamsBuilder();
        builder.stream("views", Consumed.with(Serdes.String(), Serdes.ByteArray()))
            .groupByKey()
            .windowedBy(TimeWindows.ofSizeWithNoGrace(Duration.ofMillis(WINDOW_MS)))
            .count(Materialized.as(store.equals("rocksDB") ? Materialized.StoreType.ROCKS_DB : Materialized.StoreType.IN_MEMORY))
            .toStream()
            .map((key, count) -> KeyValue.pair(key.key() + "@" + key.window().start() / 1000, count.toString()))
            .to(store, Produced.with(Serdes.String(), Serdes.String()));
        var settings = new Properties();
        settings.putAll(Map.of(
            "bootstrap.servers", servers, "application.id", store, "state.dir", store, "processing.guarantee", "exactly_once_v2",
            "commit.interval.ms", 1000, "num.stream.threads", 2, "statestore.cache.max.bytes", 256L << 20, "max.poll.records", 10_000));
        var running = new CountDownLatch(1);
        try (var admin = admin(); var streams = new KafkaStreams(builder.build(), settings)) {
            streams.setStateListener((state, before) -> { if (state == KafkaStreams.State.RUNNING) running.countDown(); });
            streams.start();
            running.await();
            long started = System.nanoTime(), committed = 0;
            while (committed < records) {
                if (!streams.state().isRunningOrRebalancing()) throw new IllegalStateException("Kafka Streams has stopped");
                Thread.sleep(100);
                var offsets = admin.listConsumerGroupOffsets(store).partitionsToOffsetAndMetadata().get().values();
                committed = offsets.stream().filter(Objects::nonNull).mapToLong(OffsetAndMetadata::offset).sum();
            }
            System.out.println((System.nanoTime() - started) / 1e9);
        }
    }

    /** Fails unless the last committed count of each page and window is right. */
    static void check(String topic) {
        var expected = new HashMap<String, Long>();
        generate((page, time) -> expected.merge(page + "@" + (time - time % WINDOW_MS) / 1000, 1L, Long::sum));
        var found = new HashMap<String, Long>();
        Map<String, Object> settings = Map.of("bootstrap.servers", servers, "isolation.level", "read_committed", "max.poll.records", 10_000);
        try (var consumer = new KafkaConsumer<>(settings, new StringDeserializer(), new StringDeserializer())) {
            var partitions = consumer.partitionsFor(topic).stream().map(own -> new TopicPartition(topic, own.partition())).toList();
            consumer.assign(partitions);
            consumer.seekToBeginning(partitions);
            var ends = consumer.endOffsets(partitions);
            while (partitions.stream().anyMatch(partition -> consumer.position(partition) < ends.get(partition)))
                consumer.poll(Duration.ofMillis(100)).forEach(record -> found.put(record.key(), Long.valueOf(record.value())));
        }
        if (!found.equals(expected)) throw new AssertionError(topic + " has " + found.size() + " counts, not the right " + expected.size());
    }

    public static void main(String[] arguments) throws Exception {
        servers = arguments[0];
        records = Long.parseLong(arguments[1]);
        switch (arguments[2]) {
            case "load" -> load();
            case "streams" -> streams(arguments[3]);
            default -> check(arguments[3]);
        }
    }
}
